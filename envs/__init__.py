"""Your own environments."""
