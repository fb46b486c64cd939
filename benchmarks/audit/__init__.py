"""A search of whole models' sm_90 code for what makes a kernel slow. It needs no GPU."""
