"""Columns freed of their units: as ranks and scores, as classes, or as bins."""
