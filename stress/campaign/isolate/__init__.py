"""`isolate`: the hosts and links to drain."""
