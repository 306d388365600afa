"""Running a pipeline once and keeping its rows: `cache` and `write_parquet`."""
