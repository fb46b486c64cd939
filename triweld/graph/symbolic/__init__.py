"""Integer expressions, and the index maps that are made of them."""
