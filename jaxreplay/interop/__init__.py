"""All that is impure or needs an optional package."""
