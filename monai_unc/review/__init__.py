"""What people have made of a run's masks: their corrections, each case's outcome, and the audit of unflagged cases."""
