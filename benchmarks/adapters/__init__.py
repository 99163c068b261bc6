"""Adapters that are switched at run time: their accuracy, their cost, and the time to switch."""
