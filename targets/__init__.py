"""The hardware that npuc emits for, and the bundle that holds the result."""
