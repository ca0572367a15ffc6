"""One run, in order: launch, watch, blame, verdict."""
