"""Running environments that are written in JAX, so that each step comes out as a `Transition`."""
