"""Reports on what was compiled: what a bundle holds, and what runs where."""
