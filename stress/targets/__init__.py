"""What is under test on a node. Its agent drives it through `Target`."""
