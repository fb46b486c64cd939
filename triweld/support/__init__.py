"""Plumbing that knows nothing of the IR."""
