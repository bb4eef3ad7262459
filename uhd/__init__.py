"""Which candidate is best: features, models and training."""
