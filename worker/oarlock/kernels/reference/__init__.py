"""The plain torch back end: what every kernel must compute, and what serves on a CPU."""
