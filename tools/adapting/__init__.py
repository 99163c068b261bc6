"""Turning a PEFT adapter into a file that a compiled bundle can switch to."""
