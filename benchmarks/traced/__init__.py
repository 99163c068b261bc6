"""Which of transformers' causal models compile by tracing."""
