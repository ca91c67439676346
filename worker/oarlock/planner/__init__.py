"""Decides which kernel runs each product, and how GPU memory is spent."""
