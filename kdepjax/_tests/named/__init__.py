"""The tests that do what their papers say."""
