"""Array tools that know nothing of kernels or statistics."""
