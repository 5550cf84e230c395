"""Pure functions of a store, some places in it and options. Nothing here writes, or chooses places at random."""
