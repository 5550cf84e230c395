"""Returns and advantage estimators."""
