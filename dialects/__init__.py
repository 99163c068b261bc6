"""The ops and types of the IR, with their syntax, verifiers and NumPy semantics."""
