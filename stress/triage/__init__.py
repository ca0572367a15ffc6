"""Finds the first cause of a failure in logs. It imports neither torch nor Ray.

Imports point one way: `reproduce` uses `diagnose`, which uses `decode`, which uses `read`.
"""
