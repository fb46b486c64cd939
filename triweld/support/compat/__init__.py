"""Every private name of torch and Triton that Triweld uses."""
