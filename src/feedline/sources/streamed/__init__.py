"""Files whose rows are found by reading them: text, JSON, CSV and tar."""
