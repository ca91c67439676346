"""Oarlock: a distributed multi-GPU inference worker for language models."""
