"""The collector: batches of a fixed number of steps, on the CPU or in a CUDA graph."""
