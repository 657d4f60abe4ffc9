"""Evaluation: one closed loop, the scenarios and observers that run on it, and their results."""
