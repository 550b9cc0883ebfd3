"""Scores, thresholds, metrics, the detector and its file."""
