"""Every private name of torch and Triton that Triweld uses, in one module for each."""
