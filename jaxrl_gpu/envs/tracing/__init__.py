"""Traces an environment's functions, and notices when a trace is wrong or out of date."""
