"""The engines that a pool can run, and what they share: a model's files, and membership of a cluster."""
