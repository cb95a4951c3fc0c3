"""Count the bytes and the FLOPs that a computation cannot avoid, by watching the torch ops that it calls."""
