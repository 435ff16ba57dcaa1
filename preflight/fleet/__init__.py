"""One report for many nodes. Each checks itself; node 0 gathers their answers and folds them together."""
