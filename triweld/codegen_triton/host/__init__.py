"""The Python module that holds a program's kernels and launches them."""
