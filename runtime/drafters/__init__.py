"""The built-in drafters."""
