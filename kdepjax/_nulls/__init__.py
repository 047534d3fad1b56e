"""From statistics to p-values."""

# Importing a module of nulls adds them to the table.
from kdepjax._nulls import asymptotic, wild  # noqa: F401
