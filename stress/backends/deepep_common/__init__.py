"""What the DeepEP back ends share."""
