"""Reinforcement learning in which environments, replay and learning are one JAX program."""

import lazy_loader

__version__ = "0.2.0"

# The names in __init__.pyi load on first use, so that a command can speak before JAX has loaded.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
