"""The CPU target: kernels in C, and the emitter that lists a model's calls of them."""
