"""Layouts, buffers and in-place updates."""
