"""Finds a checkpoint, and reads its configuration and each rank's part of its weights."""
