"""Readers that turn checkpoints and other tools' graphs into IR."""
