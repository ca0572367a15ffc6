"""The scenario format: its schema, presets and loading."""
