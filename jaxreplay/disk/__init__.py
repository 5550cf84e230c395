"""`OnDisk`: the observations in files, and their numbers in an ordinary buffer."""
