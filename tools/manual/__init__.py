"""The generators of the reference pages under docs/."""
