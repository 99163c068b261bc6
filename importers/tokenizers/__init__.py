"""Tokenizers and chat templates, from any kind of checkpoint."""
