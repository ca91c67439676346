"""Latent attention. csrc/latent/latent.cuh says how it is absorbed or expanded."""
