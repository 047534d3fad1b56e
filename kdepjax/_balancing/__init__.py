"""Weights that make one sample match another."""
