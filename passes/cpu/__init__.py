"""Passes that write the CPU's functions as kernel calls."""
