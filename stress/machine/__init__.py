"""Readers of the node that this process runs on. None of them touches CUDA."""
