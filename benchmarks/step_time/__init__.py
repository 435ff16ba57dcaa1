"""The time of a step, against published runs."""
