"""A run's folder: its Parquet tables, logs and verdict."""
