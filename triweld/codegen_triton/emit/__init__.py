"""The body emitter: Triton source for any value at any index."""
