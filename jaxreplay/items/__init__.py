"""Which items the held steps make, and which of them are on offer."""
