"""The environments that this package defines. `registry.SOURCES` gives each module's prefix."""
