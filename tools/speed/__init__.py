"""Estimating a bundle's speed, and searching for a faster lowering."""
