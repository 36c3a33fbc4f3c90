"""Your own agents."""
