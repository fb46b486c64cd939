"""Keeping what `torch.compile` has made, for other processes and other machines."""
