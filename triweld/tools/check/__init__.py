"""Comparing compiled code with eager, and narrowing down a difference."""
