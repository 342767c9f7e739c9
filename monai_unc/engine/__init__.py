"""The MONAI evaluator and handlers that join reading, models, sampling and writing."""
