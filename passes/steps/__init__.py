"""Passes that turn one function into step programs and their graphs."""
