"""VOSo as plain tensor code that knows no model."""
