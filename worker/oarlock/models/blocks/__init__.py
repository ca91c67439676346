"""One spec for each kind of block, without torch. The file of the same name in `layers` runs it."""
