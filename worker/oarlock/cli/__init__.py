"""The oarlock command."""
