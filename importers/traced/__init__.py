"""Models that have no family, read from their PyTorch code. Most of this folder needs torch."""
