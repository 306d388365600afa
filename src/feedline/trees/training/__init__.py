"""Boosting on matrices, in one process or as one of many workers."""
