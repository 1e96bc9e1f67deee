"""Data on disk, one file a format. A format imports its library when it is opened."""
