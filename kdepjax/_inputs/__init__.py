"""From what users pass (arrays, tables, labels, options, keys) to checked samples."""
