"""A cause to a scenario that `epstress run` can run."""
