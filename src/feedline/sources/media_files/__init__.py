"""Rows that name media files: a tree of folders, or a file that describes them."""
