"""A checkpoint's weights: where they are, how each tool stores them, and how we hold them."""
