"""Steps and a source to arrays."""
