"""`Sharded`: any buffer that samples, split over the devices of a mesh."""
