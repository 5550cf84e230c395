"""Everything that serves earlier releases: their checkpoints, their pickles and their import paths."""
