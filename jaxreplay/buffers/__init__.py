"""One file a buffer: each combines a store, a rule for its items and a way to read one."""
