"""Weights in RAM, which are counted and not held, and the files that they come from and go to."""
