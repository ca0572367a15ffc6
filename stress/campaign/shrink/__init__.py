"""`shrink`: the smallest scenario that still has a failure."""
