"""Large plans of random shapes, layouts and dtypes, checked against what a GPU needs."""
