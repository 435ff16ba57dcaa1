"""What the dialects share, so that each is mostly a table."""
