"""Measures `preflight/sizing/model/networks.json` on the virtual GPU."""
