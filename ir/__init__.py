"""What every layer shares: diagnostics, weights, text, the interpreter and the pass manager."""
