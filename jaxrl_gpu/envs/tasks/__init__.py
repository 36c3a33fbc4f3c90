"""Built-in tasks. Add one to a suite's `_TASKS`, or list a new suite in `registry.SOURCES`."""
