"""Many cases into one run folder."""
