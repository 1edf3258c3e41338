"""Choosing new codes, by rounding or by calibration."""
