"""The inference loop for video, and scoring of still images."""
