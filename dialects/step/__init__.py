"""Steps: what the host does around graph calls, as ops and as plain programs."""
