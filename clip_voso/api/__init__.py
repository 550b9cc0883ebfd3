"""Loads files, and builds detectors from the learners."""
