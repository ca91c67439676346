"""The replicas, and which of them runs each request."""
