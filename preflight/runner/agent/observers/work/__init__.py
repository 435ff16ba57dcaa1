"""Observers of what takes a step's time: its kernels, its collectives and its loader."""
