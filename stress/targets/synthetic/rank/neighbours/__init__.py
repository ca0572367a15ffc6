"""What a rank does beside its rounds: side traffic, rebalancing and idle gaps."""
