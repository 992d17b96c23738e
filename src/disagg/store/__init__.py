"""The shared prefix store: blocks that outlive a worker's cache, and that every prefill worker can load."""
