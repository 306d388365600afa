"""From a location to the files that are its data: their format, their config and their split."""
