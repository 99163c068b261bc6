"""`npuc explain`: why a graph will not lower on a SoC, and its repair."""
