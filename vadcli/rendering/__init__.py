"""Overlays, event videos, thumbnails and contact sheets."""
