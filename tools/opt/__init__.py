"""What `npuc-opt` is made of, and the test helpers that are built on it."""
