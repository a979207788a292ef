"""Clip discovery, decoding into timestamped frames, and video encoding."""
