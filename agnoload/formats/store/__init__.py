"""The store: agnoload's own format, a folder of .npy files and a manifest."""
