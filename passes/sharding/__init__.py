"""Cutting a model into context binaries: what `shard` does, and a dry run predicts."""
