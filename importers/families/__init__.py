"""One file for each `model_type`. A `Family` that a file here defines is registered."""
