"""A run's history, cut down to what a page or a trace can show."""
