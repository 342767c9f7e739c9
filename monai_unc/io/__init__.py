"""Finding cases, reading scans, and writing maps and records."""
