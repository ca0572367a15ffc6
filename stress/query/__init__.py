"""SQL over many runs, through DuckDB."""
