"""The driver's work, whatever the transport: admission, text and the replicas. It never imports torch."""
