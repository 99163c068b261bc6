"""Rewriting refused nodes into ones that the rules accept."""
