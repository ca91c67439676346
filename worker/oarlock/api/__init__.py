"""The gRPC service: stubs that scripts/generate-stubs writes, and the limits of a call."""
