"""Loops over "run one scenario"."""
