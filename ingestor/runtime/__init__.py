"""Running a recipe on a caller's arrays."""
