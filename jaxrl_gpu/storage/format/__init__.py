"""The run format: stored names, settings as JSON, and migrations from older formats."""
