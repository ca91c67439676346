"""The process that clients talk to: gRPC, checks and text. It never imports torch."""
