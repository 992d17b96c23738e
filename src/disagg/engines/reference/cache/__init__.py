"""The reference engine's paged cache: its tensors, who holds each block, and its prefix cache."""
