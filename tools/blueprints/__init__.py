"""Derives `preflight/sizing/model/blueprints.json` from the installed transformers."""
