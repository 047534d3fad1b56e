"""How far a series remembers its past."""
