"""The hardware that Triweld plans for, and the time model."""
