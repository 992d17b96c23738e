"""The engines that a pool can run, and what they share: their interface, and a model's files."""
