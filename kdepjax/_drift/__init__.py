"""Drift: a monitor of new rows against a reference, and the change points of a series."""
