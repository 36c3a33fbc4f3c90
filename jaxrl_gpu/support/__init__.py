"""Helpers that know nothing of RL: pytrees, control flow, files, diagnostics and statistics."""
