"""Results as tables, charts and verdicts on the goals."""
