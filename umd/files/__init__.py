"""Descriptor files: errors, diagnostics, JSON with comments, typed documents and their JSON Schemas."""
