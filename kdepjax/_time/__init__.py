"""Seasons and trends in plain columns, of shape (k, n).

The functions take NumPy's arrays and JAX's alike, so a traced call removes what a plain call does. `steps`, the time of
each row in units of a typical step, is always a NumPy array.
"""
