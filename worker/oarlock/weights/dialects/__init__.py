"""Each dialect reads the tensors that one family of tools writes into a weight format."""
