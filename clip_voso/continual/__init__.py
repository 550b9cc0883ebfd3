"""The study of forgetting, for detectors that learn from a stream."""
