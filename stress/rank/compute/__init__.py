"""The real work between exchanges: attention and the GEMMs of the experts."""
