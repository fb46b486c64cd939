"""Attention, found by its structure: kernels that make tiles of scores and never store them."""
