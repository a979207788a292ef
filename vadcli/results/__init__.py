"""Stored results: schemas, readers, writers and transactions. Nothing here imports torch."""
