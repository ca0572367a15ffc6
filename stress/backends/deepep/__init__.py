"""`deepep`: DeepEP V1's normal kernels."""
