"""Rewrites that give a kernel more parallelism, or hand its GEMMs to a library."""
