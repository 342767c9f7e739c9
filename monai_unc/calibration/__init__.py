"""From finished runs on ordinary scans to a policy."""
