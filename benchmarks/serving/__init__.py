"""Benchmarks of `npuc serve`, through programs that others wrote."""
