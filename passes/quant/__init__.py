"""Passes that make a model easier to round, and round it; and their mathematics."""
