"""Adapters that put the transfer library inside other engines."""
