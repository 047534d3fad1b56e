"""What a null hypothesis allows to be done to the rows."""

# Importing a module of designs adds them, and their nulls, to the tables.
from kdepjax._designs import bootstrap, clusters, independent, series, strata  # noqa: F401
