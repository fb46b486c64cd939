"""Importing an ATen graph as programs, and running what is left between them."""
