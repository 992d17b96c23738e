"""vLLM: the connector that runs inside it, and the server that a pool starts. Only the former imports vLLM."""
