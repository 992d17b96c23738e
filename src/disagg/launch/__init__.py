"""Starts a whole cluster, on this machine or on Ray, keeps it running, and leaves nothing behind."""
