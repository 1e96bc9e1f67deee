"""The `agnoload` command."""
