"""Finds a model's files, and names what is in them. It loads no weights, so every process can use it."""

from disagg.engines.checkpoint.folder import Checkpoint

__all__ = ["Checkpoint"]
