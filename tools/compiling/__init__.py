"""`npuc compile`: its plan, its cached stages and the vendor's jobs."""
