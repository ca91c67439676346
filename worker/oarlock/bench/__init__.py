"""Times a server through the gRPC client."""
