"""`oarlock check`: tests a machine's GPUs and the links between them, with no model."""
