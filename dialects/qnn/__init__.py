"""QNN graphs: as plain data, as ops, and as NumPy arithmetic."""
