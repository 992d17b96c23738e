"""Loads a transformers model, learns what it caches, and runs it on a paged pool."""
