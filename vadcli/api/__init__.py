"""The Python API: one function for each CLI command, from input paths to output files."""
