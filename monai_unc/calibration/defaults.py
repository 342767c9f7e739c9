"""What ``calibrate`` does unless told otherwise. The command line reads this, so it imports nothing."""

FALSE_ALARM = 0.05
MINUTES = 30.0
#: What each class is checked by beside its mask, and ``feature_distance`` for the image.
CLASS_SCORES = ("fiu_od", "pairwise_dice", "soft_dice", "feature_distance")
