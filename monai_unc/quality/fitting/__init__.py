"""Fitting a policy to measured calibration cases."""
