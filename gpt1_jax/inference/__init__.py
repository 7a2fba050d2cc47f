"""Generation, scoring and prediction."""
