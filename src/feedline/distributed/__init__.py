"""Ranks, and the ways to divide a stream among them."""
