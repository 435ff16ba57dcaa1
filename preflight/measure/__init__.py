"""`preflight measure`: deciding which runs to make, and reading them. `session.measure` is the way in."""
