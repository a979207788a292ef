"""The networks of the default method, their training data, and device selection."""
