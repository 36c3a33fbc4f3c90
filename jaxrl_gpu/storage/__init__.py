"""All that knows the format of a run directory."""
