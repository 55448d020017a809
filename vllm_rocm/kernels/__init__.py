"""Each operation as a torch reference and as faster kernels with the same signature."""
