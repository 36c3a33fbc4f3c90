"""A run from its config to its result: `resolve` decides every setting, and `train` runs it."""
