"""Rewrites that are written as a pattern, a check and a replacement."""
