"""One run of a real server."""
