"""The loops around the body emitter, in a file for each kind of kernel."""
