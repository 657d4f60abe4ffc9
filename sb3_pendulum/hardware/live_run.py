"""A controller that runs on the PC, in a closed loop with a board."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from sb3_pendulum.control.fault_detection import FAULT_DESCRIPTIONS, Fault
from sb3_pendulum.control.pipeline import PERIOD_INDEX
from sb3_pendulum.control.supervisor import NEAR_GOAL_COS, Mode
from sb3_pendulum.evaluation.agents import ControllerAgent
from sb3_pendulum.evaluation.closed_loop import run_closed_loop
from sb3_pendulum.hardware.compiled_controller import CompiledController
from sb3_pendulum.hardware.core_sources import CONTROLLER_BRAKING_SECONDS
from sb3_pendulum.hardware.protocol import SEQUENCE_MODULUS
from sb3_pendulum.hardware.serial_plant import SerialPlant
from sb3_pendulum.hardware.step_log import StepLog
from sb3_pendulum.model.base_joint import create_base_joint
from sb3_pendulum.model.joint_coordinates import wrap_angles

_STATUS_INTERVAL_SECONDS = 0.2


@dataclass
class RunStatus:
    """The progress of a run, which is updated in place.

    Attributes:
        seconds: Since the controller started.
        mode: The controller's `Mode`, in words.
        readings: The base's position and each link's angle from upright, in words.
        held_seconds: For how long the chain has been near its goal, without a break.
        step_count: The control periods.
        late_count: Those in which the board did not get the command for the period's own readings.
        fault: The controller's.
    """

    seconds: float = 0.0
    mode: str = ""
    readings: str = ""
    held_seconds: float = 0.0
    step_count: int = 0
    late_count: int = 0
    fault: Fault = Fault.NONE

    def __str__(self) -> str:
        return f"{self.seconds:6.1f} s  {self.mode:<8}  {self.readings}  late {self.late_count}"

    def summarize_run(self) -> str:
        outcome = "the chain was not at its goal at the end"
        if self.held_seconds:
            outcome = f"the chain held its goal for the last {self.held_seconds:.1f} s"
        return f"In {self.seconds:.1f} s, {self.late_count:,} of {self.step_count:,} commands were late, and {outcome}"


def run_controller(
    plant: SerialPlant,
    controller: CompiledController,
    goal: np.ndarray | None,
    log: StepLog,
    seconds: float,
    status: RunStatus,
    show_status: Callable[[RunStatus], None],
) -> None:
    """Run `controller` on the homed `plant` for `seconds`, and call `show_status` five times a second.

    `goal` is a column with +1 or -1 for each link, and None for a policy without goals.

    Raises:
        RuntimeError: If the controller reports a fault, or the board stops the drive.
    """
    agent = ControllerAgent(controller, 1, goal)
    unit = create_base_joint(plant.rig).position_unit
    status_steps = max(1, round(_STATUS_INTERVAL_SECONDS / plant.period))

    def update_status(time: float, plant: SerialPlant) -> bool:
        sample = plant.connection.sample
        agent.memory[PERIOD_INDEX] = plant.measured_period
        status.seconds = time
        status.step_count += 1
        status.late_count += (sample.sequence - sample.command_sequence) % SEQUENCE_MODULUS > 1
        status.fault = Fault(int(agent.faults[0]))
        if status.step_count % status_steps == 0:
            state = plant.state
            is_held = (state.cos if goal is None else goal * state.cos).min() > NEAR_GOAL_COS
            status.held_seconds = is_held * (status.held_seconds + status_steps * plant.period)
            mode = Mode(controller.pipeline.unpack_memory(agent.memory).supervisor.mode.item())
            status.mode = mode.name.lower().replace("_", "-")
            angles = " ".join(f"{angle:+4.0f}°" for angle in np.degrees(wrap_angles(state.angles[:, 0])))
            status.readings = f"x {state.base_position.item():+.3f} {unit}  angles {angles}"
            show_status(status)
        return status.fault != Fault.NONE

    run_closed_loop(agent, plant, [log.record_step, update_status], seconds)
    if status.fault == Fault.NONE:
        return
    status.held_seconds = 0.0
    message = f"the controller reports fault {status.fault.value}: {FAULT_DESCRIPTIONS[status.fault]}"
    try:
        run_closed_loop(agent, plant, [log.record_step], CONTROLLER_BRAKING_SECONDS)
    except (RuntimeError, ConnectionError) as error:
        message += f". Then {error}"
    raise RuntimeError(message)
