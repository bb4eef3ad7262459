"""Descriptors in, running kernels out."""
