"""Which worker has which prefix cached, learned from the KV events that engines publish."""
