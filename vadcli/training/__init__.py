"""Training: one pass over the video, then fitting and calibration from what it retained."""
