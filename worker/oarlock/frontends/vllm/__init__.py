"""vLLM's gRPC service, as an adapter over serving/."""
