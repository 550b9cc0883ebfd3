"""Learning new classes from a stream."""
