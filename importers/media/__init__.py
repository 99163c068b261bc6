"""What is not text: its files, and the samples that npuc calibrates and scores on."""
