"""The HTML report for reviewing events."""
