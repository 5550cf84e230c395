"""Adapters for other libraries. Each module here is public, and needs its library."""
