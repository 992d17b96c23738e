"""KDA replay caches, for any engine."""
