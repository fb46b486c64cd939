"""The `triweld` command."""
