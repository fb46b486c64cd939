"""Convolutions as implicit GEMMs, as direct kernels, or as library calls in a good layout."""
