"""Run folders: their records, who owns each file, and resuming."""
