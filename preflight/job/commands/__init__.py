"""Reading launch commands, job scripts and manifests."""
