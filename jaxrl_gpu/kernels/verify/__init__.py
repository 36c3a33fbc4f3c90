"""Checks a kernel against XLA before its first use."""
