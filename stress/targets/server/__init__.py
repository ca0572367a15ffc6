"""A real server under test: its processes on each node, its plugin, and its load."""
