"""Batched simulation on `mujoco.rollout`: physics, actuators and sensors. It depends on no task."""
