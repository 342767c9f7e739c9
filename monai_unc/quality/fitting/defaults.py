"""What ``calibrate`` does unless told otherwise. The command line reads this, so it imports nothing."""

MISS_RATE = 0.05
FALSE_ALARM = 0.05
#: What each class is judged by beside its mask, and ``feature_distance`` for the image.
CLASS_SCORES = ("fiu_od", "pairwise_dice", "soft_dice", "ape", "feature_distance")
