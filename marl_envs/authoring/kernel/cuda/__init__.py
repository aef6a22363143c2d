"""The CUDA back end: the code that Numba makes for the CPU, retargeted to PTX."""
