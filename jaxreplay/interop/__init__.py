"""Adapters for other libraries. Each module without an underscore is public, and needs its library."""
