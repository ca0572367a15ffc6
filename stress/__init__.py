"""epstress: a chaos and stress testbed for expert-parallel communication.

Only `stress.api` is public.
"""

__version__ = "0.1.0"
