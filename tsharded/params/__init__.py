"""A model's parameters: checking them, choosing their units and dtypes, and sharding each."""
