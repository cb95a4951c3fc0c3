"""For each notebook, the tables and figures that only it shows."""
