"""Questions about two series in time order."""
