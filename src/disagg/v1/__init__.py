"""Generated from proto/disagg/v1 by scripts/generate.py."""
