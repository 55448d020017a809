"""How weights are held for kernels to read, whatever file they came from. One file each."""
