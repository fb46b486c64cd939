"""Loading and running generated modules: compiled on a GPU, interpreted on a CPU."""
