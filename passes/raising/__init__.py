"""From the primitives that a traced model comes in, to the ops that the later passes know."""
