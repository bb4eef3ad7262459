"""Fitting a model to timings, judging its picks, and reporting on it."""
