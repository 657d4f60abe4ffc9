"""The board behind `--port sim`: the firmware's own core, on a simulated rig."""

from dataclasses import replace

import numpy as np

from sb3_pendulum.hardware.core_sources import compute_base_resolution, compute_count_sizes, create_core_sources
from sb3_pendulum.hardware.native_core import NativeCore
from sb3_pendulum.hardware.protocol import InputFlag
from sb3_pendulum.model.base_joint import create_base_joint
from sb3_pendulum.model.imperfections import get_standard_imperfections
from sb3_pendulum.model.joint_coordinates import to_world_coordinates
from sb3_pendulum.model.rig import Rig
from sb3_pendulum.model.rig_batch import RigBatch
from sb3_pendulum.sim.imperfect_plant import ImperfectPlant
from sb3_pendulum.sim.plant import count_fine_substeps

#: The end stops are this far beyond the end switches, at the first hinge.
_OVERTRAVEL = 0.02  # m
#: The base starts this fraction of the way from the middle to an end, so that homing has something to find.
_START_FRACTION = 0.2
#: A stepper follows the board's speed, whatever the rig's limits. Its own are this many times as high.
_STEPPER_LIMIT_FACTOR = 20


class SimulatedBoard:
    """A `Port` whose time advances by one period with each read, so that it runs as fast as the PC allows.

    The rig has the trial's imperfections, the same in each run, but an exact clock. Its end switches are at the ends
    of its range, if it has any. A link's encoder is absolute if it has an `angle_zero`.

    Args:
        firmware_rig: The rig for which the firmware is built.
        rig: The rig that is simulated. Its calibration keys and resolutions describe its wiring.
    """

    def __init__(self, firmware_rig: Rig, rig: Rig) -> None:
        for key in ("base", "links", "drive"):
            if getattr(rig, key) != getattr(firmware_rig, key):
                raise ValueError(
                    f"{key} is {getattr(rig, key)} in the simulated rig, and {getattr(firmware_rig, key)} in the "
                    "command's"
                )
        self._base = create_base_joint(rig)
        self._count_sizes = compute_count_sizes(rig)
        self._resolution = compute_base_resolution(rig)
        self._rig = rig = rig.updated(control_rate=firmware_rig.control_rate)
        if rig.drive == "acceleration":
            max_acceleration = min(_STEPPER_LIMIT_FACTOR * rig.max_command, rig.get_limits("max_acceleration")[1])
            self._rig = rig.updated(max_acceleration=max_acceleration, max_speed=None)
        imperfections = replace(get_standard_imperfections(rig), period=0.0, jitter=0.0)
        self._plant = ImperfectPlant(
            self._rig,
            RigBatch.from_rigs([self._rig]),
            [imperfections],
            np.random.default_rng(0),
            count_fine_substeps(rig.period),
        )
        readings = np.r_[_START_FRACTION * self._base.position_limit, np.zeros(rig.links)]
        state = np.r_[to_world_coordinates(readings[:, None])[:, 0], np.zeros(1 + rig.links)]
        self._plant.reset_states(np.arange(1), state[None])
        absolute_mask = sum(1 << index for index, zero in enumerate(rig.angle_zero) if zero)
        self._core = NativeCore(create_core_sources(firmware_rig), 0.0, self._base.has_end_stops, absolute_mask)
        self._time = 0.0
        self._step_speed = 0.0
        self._has_started = False

    def read_bytes(self) -> bytes:
        rig = self._rig
        self._time += rig.period
        output = self._core.update_output(self._time)
        action = output.action
        if rig.drive == "acceleration":
            speed_change = output.counts_per_second * self._resolution - self._step_speed
            action = np.clip(speed_change / rig.period / rig.max_command, -1, 1)
            self._step_speed += action * rig.max_command * rig.period
        # A base without friction would roll down the rail's slope before it is homed.
        self._has_started = self._has_started or output.is_enabled
        if self._has_started:
            self._plant.apply_action(np.array([action]))
        overtravel = (abs(self._plant.state.base_position.item()) - self._base.end_stop) * self._base.lever_arm
        if overtravel > _OVERTRAVEL:
            raise RuntimeError("the simulated base has hit its end stop")
        counts = np.rint(self._plant.read_sensors()[:, 0] / self._count_sizes).astype(int).tolist()
        self._core.process_sample(self._time, counts, InputFlag.SWITCH_OPEN if overtravel > 0 else 0)
        return self._core.take_bytes()

    def write_bytes(self, data: bytes) -> None:
        self._core.receive_bytes(self._time, data)

    def get_time(self) -> float:
        return self._time

    def close(self) -> None:
        self._plant.close()
