"""Pure functions of what was seen of a real server."""
