"""Ranks of our own, which call a dispatch and combine library and check every row."""
