"""Attention and the GEMMs that a rank computes between its calls."""
