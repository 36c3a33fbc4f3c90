"""Turns every kernel off for what is traced inside a block."""

import jax

kernels_allowed = jax.make_user_context(True)
"""`with kernels_allowed(False): ...`. JAX keeps what it traces under each value apart."""
