"""Turns constraints into masks of allowed tokens, with llguidance, in a process beside rank 0."""
