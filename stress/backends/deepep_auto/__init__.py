"""`deepep-auto`: both kinds of DeepEP V1's kernels, chosen in each step."""
