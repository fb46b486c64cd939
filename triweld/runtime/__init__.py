"""Loading and running generated modules: on a GPU, as the machine code of a CPU, or interpreted."""
