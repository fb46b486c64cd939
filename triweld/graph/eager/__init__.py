"""A program's interface to its callers, and its evaluation op by op in torch."""
