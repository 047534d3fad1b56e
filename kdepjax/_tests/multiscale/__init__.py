"""The default tests of independence and of two samples, which look at every scale and at single columns."""
