"""A software NIC, over which DeepEP's cross-node kernels run with every rank on one GPU."""
