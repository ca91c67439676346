"""Decides what each step computes, and which KV pages it uses. Plain integers: no torch, no numpy."""
