"""The steps for text: `tokenize`, chat templates, labels and `pack`."""
