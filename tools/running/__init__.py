"""Using a bundle: generating text from it, and scoring it."""
