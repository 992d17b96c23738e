"""The reference engine: unpatched transformers models on paged pools. Only this package runs models."""
