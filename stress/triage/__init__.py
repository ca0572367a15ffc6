"""From text to failures, wait edges and a scenario. Imports neither torch nor Ray."""
