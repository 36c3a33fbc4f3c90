"""The training loop's two forms: one compiled program, or a Python loop around a simulator."""
