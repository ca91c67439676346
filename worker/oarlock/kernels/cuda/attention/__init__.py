"""Attention over the paged KV cache: a step's work lists, then QKV preparation, decode and prefill."""
