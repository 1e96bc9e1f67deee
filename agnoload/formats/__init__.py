"""One file or folder for each format, the table of them, and how data files are found."""
