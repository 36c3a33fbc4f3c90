"""Environments: the protocol (`base`), `make` (`registry`), `Vectorize` and wrappers.

A new task goes in `tasks/`. An adapter goes in `adapters/` for a JAX library, and in `host/` for any
other simulator. `mjx/` has the base class for MuJoCo models.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
