"""From statistics to p-values."""
