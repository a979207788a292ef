"""The default method on still images."""
