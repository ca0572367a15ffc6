"""A command as a job of Ray's Jobs API: its files, its log, and how it ended."""
