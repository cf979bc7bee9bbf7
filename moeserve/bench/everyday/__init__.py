"""What a user waits for, apart from kernels and the data path."""
