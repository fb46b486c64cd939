"""Choosing among a kernel's configs by compiling and timing them."""
