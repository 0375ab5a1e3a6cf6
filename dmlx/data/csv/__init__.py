"""CSV files, which DuckDB converts once to Parquet."""
