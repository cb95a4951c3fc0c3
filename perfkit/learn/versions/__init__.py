"""The view of an op's kernel versions: each one's time, launches, source and diff."""
