"""The investigations: one folder each, with its `OP`, its ladder of kernels and its drop-in function."""
