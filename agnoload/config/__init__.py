"""A run's data described in one file, whose keys are the arguments of the Python calls."""
