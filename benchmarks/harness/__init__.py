"""Running trials in worker processes, and measuring them."""
