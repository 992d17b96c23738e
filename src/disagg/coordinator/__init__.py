"""The registry of workers, pairing, and validation of every handoff."""
