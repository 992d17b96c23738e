"""The built-in engine: unpatched transformers models on paged pools. It is exact, and not fast."""
