"""Starts a server: an embedded Ray, one actor for each rank, and the driver."""
