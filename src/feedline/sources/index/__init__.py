"""`read(index=)`: a small file that pins a source's files, and says where their rows are."""
