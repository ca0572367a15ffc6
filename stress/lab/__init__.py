"""A real multi-node Ray cluster on one machine, in namespaces that end with it."""
