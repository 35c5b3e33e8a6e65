"""Scoring extracted records against known values."""
