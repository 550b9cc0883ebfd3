"""Prompt learning on a frozen open_clip model."""
