"""Tools that run in Python around compiled steps."""
