"""Speculative decoding as the host sees it: when to draft, how deep, and what a verify step yields."""
