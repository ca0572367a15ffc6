"""`compare`: a new build against its base."""
