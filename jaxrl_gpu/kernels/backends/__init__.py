"""Machine code for each platform, and its cache on disk."""
