"""`npuc deploy` and `npuc doctor`."""
