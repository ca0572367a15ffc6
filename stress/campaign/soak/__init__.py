"""`soak`: trials drawn from a campaign, for a fixed time."""
