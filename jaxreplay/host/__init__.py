"""`Stateful`, which keeps a buffer's state and key for loops that run in Python."""
