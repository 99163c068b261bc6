"""What users call: compile, run, explain and the rest, as Python functions."""
