"""`sweep`: one scenario with each value of some options."""
