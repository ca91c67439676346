"""The parts of a decoder that run on one rank."""
