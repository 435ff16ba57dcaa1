"""Reading what users hand us, with limits: files, YAML, JSON, TOML and the values in them."""
