"""Drawing samples from a network: dropout, test-time augmentation and the inferer. Knows no file."""
