"""Where a mask may be wrong: the calibrated error map, and the few regions to look at. It touches no file."""
