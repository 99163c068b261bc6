"""Running a bundle: executors, decoding and scoring."""
