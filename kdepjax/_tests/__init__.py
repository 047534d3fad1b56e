"""The tests: a measure joined to a null distribution."""
