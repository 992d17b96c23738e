"""The reference engine's own pools."""
