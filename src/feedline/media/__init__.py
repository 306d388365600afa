"""Images, sounds and other files that a column names or holds."""
