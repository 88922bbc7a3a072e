"""Turns options into decisions, and applies those to a model."""
