"""The formats and sources of `feedline.ext`, as streams of rows."""
