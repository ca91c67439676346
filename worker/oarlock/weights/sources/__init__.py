"""Finds a checkpoint's files, and reads each rank's part of their tensors."""
