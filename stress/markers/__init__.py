"""What a rank shows its agent through shared memory, and how that is read back."""
