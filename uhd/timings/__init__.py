"""Timing tables, and their columns."""
