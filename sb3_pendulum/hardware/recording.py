"""The recordings for `identify`, taken over a board's serial port."""

from collections.abc import Callable

from sb3_pendulum.evaluation.closed_loop import run_closed_loop
from sb3_pendulum.hardware.motions import ExcitationPlayer, SwingPump
from sb3_pendulum.hardware.serial_plant import SerialPlant
from sb3_pendulum.hardware.step_log import StepLog
from sb3_pendulum.sysid.excitation_feedback import Excitation

#: The energy of the free swing, from 0 at hanging rest to 2 upright. A straight chain then rises 100°.
_SWING_ENERGY = 1.2
#: That of a swing of 3°.
_REST_ENERGY = 0.0014
#: These durations are multiplied by the rig's `time_scale`.
_PUMP_TIMEOUT_SECONDS = 15
_SWING_SECONDS = 15
_DAMPING_TIMEOUT_SECONDS = 12


def record_logs(
    plant: SerialPlant,
    excitation: Excitation,
    excitation_log: StepLog,
    swing_log: StepLog,
    report: Callable[[str], None],
) -> None:
    """Home, play `excitation`, and let the chain swing freely. `report` gets each stage, and must not block."""
    time_scale = plant.rig.time_scale
    pump = SwingPump(plant)
    report("Waiting until the chain hangs still")
    plant.wait_until_rest()
    report("Homing")
    plant.home_base()
    plant.require_range()
    seconds = len(excitation) * plant.period
    report(f"Playing the excitation for {seconds:.0f} s")
    run_closed_loop(ExcitationPlayer(excitation, plant), plant, [excitation_log.record_step], seconds)

    report("Raising the chain to about the horizontal: stay clear of it")
    timeout = _PUMP_TIMEOUT_SECONDS * time_scale
    run_closed_loop(pump, plant, [swing_log.record_step, lambda *_: pump.energy > _SWING_ENERGY], timeout)
    report(f"Holding the base for {_SWING_SECONDS * time_scale:.0f} s while the chain swings freely: do not touch it")
    pump.direction = 0
    run_closed_loop(pump, plant, [swing_log.record_step], _SWING_SECONDS * time_scale)
    # The next command waits until the chain hangs still.
    report("Damping the chain")
    pump.direction = -1
    run_closed_loop(pump, plant, [lambda *_: pump.energy < _REST_ENERGY], _DAMPING_TIMEOUT_SECONDS * time_scale)
