"""Steps for text: tokenising and packing."""
