"""Launch commands and engine flags, read as the values of a scenario."""
