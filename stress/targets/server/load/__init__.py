"""The process that sends a server its requests."""
