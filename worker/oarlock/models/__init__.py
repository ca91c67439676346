"""What a model computes. Specs, names and families do without torch; the layers and the decoder run them."""
