"""`make accelerator`: whether the library is right, in place and fast on the device that JAX has here."""
