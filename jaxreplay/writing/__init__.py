"""Every write: a function checks its arguments and returns a `Write`, whose `apply` is pure."""
