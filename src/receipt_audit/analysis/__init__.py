"""Questions about a published run, answered by DuckDB over its tables."""
