"""What a model computes. Specs, blocks, names and families do without torch; the layers and the decoder run them."""
