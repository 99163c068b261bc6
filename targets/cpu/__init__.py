"""The CPU target: kernels in C, and the emitter that calls them."""
