"""HIP sources of the built-in engines."""
