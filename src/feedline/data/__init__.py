"""Rows in memory: blocks, columns, origins, and the references that operations reorder."""
