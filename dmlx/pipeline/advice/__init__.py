"""What ``dmlx init``, ``check`` and ``describe`` learn from a table: doubtful columns, and a first pipeline file."""
