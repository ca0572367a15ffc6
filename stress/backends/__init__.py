"""The back ends. Each folder that has a `spec.py` is one, and the others hold shared code."""
