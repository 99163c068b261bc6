"""A tokenizer and its chat template as tables, which `runtime/native/text/` runs."""
