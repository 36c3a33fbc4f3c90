"""Speed and learning benchmarks, with their baselines and targets: python -m benchmarks."""
