"""gRPC, HTTP, addresses, credentials, child processes, and the contract to and from protobuf."""
