"""One pass a file, and the pipelines made of them."""
