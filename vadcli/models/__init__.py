"""Trained models, their file, and the scorers that run them."""
