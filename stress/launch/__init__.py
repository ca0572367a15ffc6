"""Ray, the placement of agents, and the agents that fork and witness the ranks."""
