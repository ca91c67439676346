"""The ports that clients call, each an adapter over serving/."""
