"""Where steps are kept and which items they make. Nothing here chooses what to sample."""
