"""Batches, ranks, epochs, state and statistics."""
