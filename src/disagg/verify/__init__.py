"""Checks that a config, a node or a whole cluster works."""
