"""Speed and learning targets, each measured beside its peer: python -m benchmarks."""
