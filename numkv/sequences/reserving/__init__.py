"""What a step takes from the pool, and what its tables become when it commits."""
