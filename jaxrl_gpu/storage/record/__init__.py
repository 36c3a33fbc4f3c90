"""`config.json`: a run's record, and what a resume may change or import."""
