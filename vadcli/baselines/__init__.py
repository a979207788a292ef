"""The published one-class methods."""
