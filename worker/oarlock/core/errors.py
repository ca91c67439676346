"""Errors whose message is meant for the user, as one line."""


class OarlockError(Exception):
    """Base of every error that Oarlock explains itself."""


class CheckpointError(OarlockError):
    """A checkpoint is broken, or uses something that Oarlock does not support."""


class StartupError(OarlockError):
    """The settings cannot be met on this machine."""
