"""`deepep-ll`: DeepEP V1's low-latency kernels."""
