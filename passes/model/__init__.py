"""Passes on the float model, and those that tidy any module."""
