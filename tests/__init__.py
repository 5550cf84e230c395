"""The tests. This file makes `tests` a package, so that an installed one of that name cannot hide it."""
