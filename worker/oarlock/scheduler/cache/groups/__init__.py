"""One file for each way to keep a sequence's past. `base.py` says what they have in common."""
