"""The public buffers, which check a call and compose the folders below."""
