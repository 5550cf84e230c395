"""The benchmarks. This file makes them a package, so that an installed one of that name cannot hide them."""
