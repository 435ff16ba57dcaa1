"""Turning the host into a `Machine`, one module per source."""
