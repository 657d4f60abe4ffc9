"""Trajectory optimization and LQR on the dynamics of a rig, without learning."""
