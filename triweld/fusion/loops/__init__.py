"""Loop nests: one class for each kind of kernel."""
