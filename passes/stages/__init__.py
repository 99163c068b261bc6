"""The stages of the compile pipeline, each with its options."""
