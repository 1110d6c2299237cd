"""Mixed precision: lets a model's data meet weights of another dtype."""
