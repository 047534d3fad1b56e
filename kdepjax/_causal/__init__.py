"""The search for a causal graph."""
