"""A rank's process: start-up, then the step loop."""
