"""From the true coordinates to the measured ones: noise, encoder offsets and quantization."""

import numpy as np

from sb3_pendulum.model.joint_coordinates import compute_encoder_steps, to_readings, to_world_coordinates
from sb3_pendulum.model.rig_batch import RigBatch

#: A velocity that is derived from an encoder lags like a finite difference over this time.
DIFFERENCE_SECONDS = 0.01
_NOISE_KEYS = (("position_noise", "angle_noise"), ("velocity_noise", "angular_velocity_noise"))


class Sensors:
    """The sensors of each of `rigs`.

    An encoder measures no velocity, so its measured velocity is a filtered difference of its readings.

    Attributes:
        is_exact: Whether the measured coordinates are the true ones. If so, `measured` is not updated.
        measured: The latest measurement, shaped like `Physics.coordinates`.
    """

    def __init__(self, rigs: RigBatch, period: float, has_offsets: bool) -> None:
        self._noise_stds = np.array(
            [np.hstack([rigs[base], rigs[links].repeat(rigs.links, axis=1)]).T for base, links in _NOISE_KEYS]
        )
        steps = compute_encoder_steps(rigs)
        self._is_quantized = steps > 0
        self._steps = np.nan_to_num(steps, nan=1)
        self._has_noise = self._noise_stds.any()
        self._has_encoders = self._is_quantized.any()
        self._has_offsets = has_offsets
        self._period = period
        self._filter_gain = min(1.0, 2 * period / (period + DIFFERENCE_SECONDS))
        self._offsets = np.zeros((rigs.links, len(rigs)))
        self.is_exact = not (self._has_noise or self._has_encoders or has_offsets)
        self.measured = np.zeros_like(self._noise_stds)
        self.set_rigs(np.arange(len(rigs)), rigs)

    def set_rigs(self, indices: np.ndarray, rigs: RigBatch) -> None:
        """Give the sensors with these `indices` the encoder offsets of `rigs`."""
        if self._has_offsets:
            self._offsets[:, indices] = rigs["encoder_zero"].cumsum(axis=1).T

    def measure_coordinates(
        self, coordinates: np.ndarray, rng: np.random.Generator, reset_indices: np.ndarray | None = None
    ) -> None:
        """Update `measured`: for all rigs after a step, or only for `reset_indices` after a reset."""
        indices = slice(None) if reset_indices is None else reset_indices
        sample = coordinates[..., indices].copy()
        if self._has_noise:
            sample += self._noise_stds[..., indices] * rng.standard_normal(sample.shape)
        sample[0, 1:] += self._offsets[:, indices]
        if self._has_encoders:
            is_quantized, steps = self._is_quantized[:, indices], self._steps[:, indices]
            readings = to_readings(sample[0])
            sample[0] = to_world_coordinates(np.where(is_quantized, np.rint(readings / steps) * steps, readings))
            if reset_indices is None:
                positions, velocities = self.measured
                differences = (sample[0] - positions) / self._period
                np.copyto(sample[1], velocities + self._filter_gain * (differences - velocities), where=is_quantized)
            else:
                np.copyto(sample[1], 0.0, where=is_quantized)
        self.measured[..., indices] = sample
