"""The vocabulary that every layer shares: blocks, streams, order and errors."""
