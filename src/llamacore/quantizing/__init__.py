"""Choosing a format for each tensor, and encoding the weights in it."""
