"""All that touches Ray: the cluster, placement, and the actors that are ranks."""
