"""Whisper: its transcripts beside transformers', and the recordings that npuc ships."""
