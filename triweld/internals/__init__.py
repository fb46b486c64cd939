"""Every private name of torch and of Triton that Triweld uses, in one module for each."""
