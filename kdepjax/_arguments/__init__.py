"""The host's part of the kernel methods: from data, kernels and `rank=` to checked samples and kernels."""
