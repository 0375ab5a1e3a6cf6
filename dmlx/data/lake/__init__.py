"""Delta and Iceberg tables, which are read in place."""
