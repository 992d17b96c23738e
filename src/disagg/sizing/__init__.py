"""Traces and capacity: what a cluster would do, worked out without running it."""
