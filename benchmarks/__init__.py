"""Every measured figure comes from here. `python -m benchmarks` runs them all."""
