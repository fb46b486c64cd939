"""The tables, chart and goals of a run on a CPU."""
