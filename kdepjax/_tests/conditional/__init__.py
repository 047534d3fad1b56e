"""The default test of conditional independence, with its regressions."""
