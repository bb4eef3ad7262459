"""Measuring kernels: for a model of an engine, or for the winner on one graph."""
