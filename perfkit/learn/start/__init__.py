"""The timing traps and the lessons of the first notebook."""
