"""Bundles: the folder that a compile writes and a run reads."""
