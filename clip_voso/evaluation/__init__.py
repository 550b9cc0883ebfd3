"""Measuring detectors: metrics, intervals and comparisons."""
