"""From finished runs on ordinary scans to a policy. `calibrate.calibrate` is the way in."""
