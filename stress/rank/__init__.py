"""What runs inside a rank: the loop, its payload, its checks and its markers."""
