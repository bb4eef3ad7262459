"""Turns the annotated schemas into the op registry. Run `python -m codegen` from a checkout."""
