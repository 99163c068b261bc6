"""Recognizing RMSNorm written out in primitives, in the `llm` dialect and in QNN graphs."""
