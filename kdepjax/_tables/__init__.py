"""Questions about the columns of one table: what differs, what depends on what, and which to keep."""
