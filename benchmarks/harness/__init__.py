"""Running trials in worker processes, on any device."""
