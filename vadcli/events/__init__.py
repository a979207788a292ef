"""From calibrated anomaly maps to regions, tracks and events. Nothing here imports torch."""
