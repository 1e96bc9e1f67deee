"""`agnoload plan`: see a plan before training on it."""
