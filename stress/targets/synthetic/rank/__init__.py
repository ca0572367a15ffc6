"""What runs in a rank's own process: its loop, its checks and its faults."""
