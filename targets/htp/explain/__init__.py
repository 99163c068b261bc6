"""Findings and the vendor's refusals, put into words."""
