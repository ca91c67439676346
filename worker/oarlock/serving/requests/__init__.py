"""A call's life: admission, checks, and its outputs as events."""
