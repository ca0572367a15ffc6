"""Ray: where the agents run, and how the driver talks to them."""
