"""The sources of `fl.source`: lists, arrays, tables, datasets, generators and engines' frames."""
