"""One rank's share of a decoder's blocks."""
