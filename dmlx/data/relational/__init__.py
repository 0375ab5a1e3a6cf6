"""Joins, aggregates and history features. `dmlx.data.relational_methods` has the methods that users call."""
