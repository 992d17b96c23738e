"""The module paths that users give their engines."""
