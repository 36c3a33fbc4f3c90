"""The host's loop around the compiled step: it sets a run up, logs, evaluates and saves."""
