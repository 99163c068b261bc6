"""The checks that a bundle passes before it is written."""
