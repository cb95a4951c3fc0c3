"""What maintainers run: the recorder, and the scripts that write the notebooks' outputs and the docs' tables."""
