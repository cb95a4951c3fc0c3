"""The ops that come with perfkit. Each folder has an `OP`, its numbered kernel versions and a drop-in function."""
