"""Which candidate is best: features, models and training. It has no public names; `ingestor` drives it."""
