"""A training run: its settings, its directory, and the host loop around the compiled step."""
