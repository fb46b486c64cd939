"""The interpreter engine, and its checked mode."""
