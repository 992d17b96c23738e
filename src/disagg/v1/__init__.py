"""Generated from proto/disagg/v1 by scripts/generate-stubs."""
