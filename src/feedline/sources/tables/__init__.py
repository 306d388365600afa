"""Files that state their numbers of rows: Parquet, Arrow and NumPy's."""
