"""Other libraries' JAX environments, as ours. `registry.SOURCES` gives each module's prefix."""
