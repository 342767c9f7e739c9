"""What ``calibrate`` does unless told otherwise. The command line reads this, so it imports nothing."""

FALSE_ALARM = 0.05
SCORES = ("fiu_od", "feature_distance")
