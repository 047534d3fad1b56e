"""Gram matrices that need not be stored, and the inner product of two centred ones."""
