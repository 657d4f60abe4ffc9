"""The controller's fault codes and its stop, on the independent derivation."""

from pathlib import Path

import numpy as np
import pytest
from lagrange import Bench, run_closed_loop
from rig_faults import WIRING_KINDS, FaultKind, FaultyBench, measure_faults

from sb3_pendulum import Rig
from sb3_pendulum.control.fault_detection import FAULT_DESCRIPTIONS, Fault
from sb3_pendulum.control.pipeline import ControlPipeline
from sb3_pendulum.control.policy import NeuralPolicy
from sb3_pendulum.evaluation.control_policies import create_pipeline
from sb3_pendulum.runs.run_directory import StoredRun
from sb3_pendulum.tasks.policy_spec import PolicySpec

RIGS_DIRECTORY = Path(__file__).parent.parent / "examples" / "rigs"
STEPPER_RUN_DIRECTORY = Path(__file__).parent / "stored" / "format_2"
REVERSED_KINDS = [kind for kind in WIRING_KINDS if kind is not FaultKind.ANGLE_ZERO_UPRIGHT]
RUNNING_KINDS = [
    FaultKind.POSITION_FROZEN,
    FaultKind.ANGLE_FROZEN,
    FaultKind.ANGLE_ZERO_UPRIGHT,
    FaultKind.DRIVE_OFF,
    FaultKind.PERMANENT_STALL,
    FaultKind.DIRECTION_STUCK,
    FaultKind.NAN_READING,
    FaultKind.READING_JUMP,
]


def create_idle_pipeline(rig):
    """Return the controller of a policy whose action is always 0."""
    return ControlPipeline(NeuralPolicy(PolicySpec("swingup", rig), lambda observations: 0 * observations[:1]))


@pytest.fixture(scope="module")
def pipeline():
    return create_pipeline(StoredRun.open(STEPPER_RUN_DIRECTORY).load_policy())


@pytest.fixture(scope="module")
def stepper_outcomes(pipeline):
    kinds = [FaultKind.NONE, *RUNNING_KINDS, FaultKind.BRIEF_STALL]
    return measure_faults(pipeline, pipeline.rig, kinds, repeats=10, seconds=5, max_onset=2.5)


@pytest.mark.parametrize("name", ["stepper_single", "quanser_ip02", "graichen_double"])
def test_initial_move_finds_reversed_part_and_passes_sound_rig(name):
    rig = Rig.of(RIGS_DIRECTORY / f"{name}.toml")
    outcomes = measure_faults(create_idle_pipeline(rig), rig, [FaultKind.NONE, *REVERSED_KINDS], repeats=8, seconds=0.7)
    assert outcomes.has_expected_code[outcomes.codes != 0].all()
    # Friction and a dead band can absorb the whole move.
    assert (~outcomes.has_expected_code).sum() <= (rig.drive == "voltage")
    assert not outcomes.has_left_rail.any()


def test_sound_triple_gets_no_fault_in_test_move():
    rig = Rig.of(RIGS_DIRECTORY / "glueck_triple.toml")
    assert not measure_faults(create_idle_pipeline(rig), rig, [FaultKind.NONE], repeats=60, seconds=0.5).codes.any()


def test_sound_rig_gets_no_fault_in_swing(stepper_outcomes):
    assert not stepper_outcomes.select_kind(FaultKind.NONE).codes.any()


@pytest.mark.parametrize("kind", [*RUNNING_KINDS, FaultKind.BRIEF_STALL], ids=lambda kind: kind.name)
def test_fault_gets_its_code_and_cart_stays_on_rail(stepper_outcomes, kind):
    outcomes = stepper_outcomes.select_kind(kind)
    assert outcomes.has_expected_code.sum() >= 8
    assert outcomes.has_left_rail.sum() <= 1


@pytest.mark.parametrize(
    ("kind", "max_speed"),
    [
        (FaultKind.NAN_READING, 0.001),
        (FaultKind.READING_JUMP, 0.001),
        (FaultKind.ANGLE_ZERO_UPRIGHT, 0.001),
        (FaultKind.DIRECTION_STUCK, 0.01),
    ],
)
def test_acceleration_drive_is_at_rest_after_fault(stepper_outcomes, kind, max_speed):
    outcomes = stepper_outcomes.select_kind(kind)
    assert outcomes.final_speeds[outcomes.has_expected_code].max() < max_speed


@pytest.mark.parametrize("kind", [FaultKind.MOTOR_REVERSED, FaultKind.POSITION_REVERSED], ids=lambda kind: kind.name)
def test_stop_after_bad_reading_does_not_trust_unverified_sign(kind):
    rig = Rig.of(RIGS_DIRECTORY / "stepper_single.toml")
    pipeline = create_idle_pipeline(rig)
    bench = FaultyBench(rig, [[0, np.pi, 0, 0]], kind, 0, exact_errors={"period": 0.02})
    memory = np.zeros((pipeline.inputs["memory"], 1))
    for step in range(200):
        readings = bench.readings().T
        readings[1] += np.nan if step == 6 else 0
        command, fault, memory = pipeline(readings, memory)
        bench.step(command[0])
    assert fault == Fault.INVALID_INPUT
    assert abs(bench.states[0, 2]) < 0.02


def test_stepper_that_is_given_speed_stops_after_frozen_position(pipeline):
    outcomes = measure_faults(
        pipeline, pipeline.rig, [FaultKind.POSITION_FROZEN], 10, seconds=4, max_onset=2.5, uses_speed=True
    )
    assert outcomes.has_expected_code.all()
    assert outcomes.final_speeds.max() < 0.001


def test_brief_stall_under_step_count_is_often_found(pipeline):
    outcomes = measure_faults(pipeline, pipeline.rig, [FaultKind.BRIEF_STALL_STEP_COUNT], 40, seconds=4.5, max_onset=4)
    assert outcomes.has_expected_code.sum() >= 12


def test_knock_on_balanced_link_is_no_stall(pipeline):
    bench = Bench(pipeline.rig, [[0, 3.1, 0, 0]] * 4)
    for progress in run_closed_loop(pipeline, bench, 1, 7):
        if progress.time == 6:
            assert np.cos(bench.states[:, 1]).min() > 0.99
            bench.states[:, 3] += [-1, 1.5, -2, 3]
    assert not progress.faults.any()


def test_stale_position_is_braked_and_named_while_links_spin():
    rig = Rig.of(RIGS_DIRECTORY / "graichen_double.toml")
    pipeline = create_idle_pipeline(rig)
    states = [[0, np.pi, np.pi, 0, rate, rate] for rate in np.linspace(12, 20, 10)]
    bench = FaultyBench(rig, states, FaultKind.POSITION_FROZEN, np.linspace(0.6, 0.8, 10))
    *_, progress = run_closed_loop(pipeline, bench, 1, 1.8)
    assert (progress.faults == Fault.POSITION_FROZEN).all()
    assert np.abs(bench.states[:, 3]).max() < 0.05


def test_controller_gives_up_on_rig_that_never_swings_up():
    rig = Rig(1, control_rate=25, encoder_counts=4096)
    pipeline = create_idle_pipeline(rig)
    bench = Bench(rig, [[0, np.pi, 0, 0]])
    bench.substeps = 1
    memory = np.zeros((pipeline.inputs["memory"], 1))
    faults = []
    for _ in range(60 * 25):
        command, fault, memory = pipeline(bench.readings().T, memory)
        bench.step(command[0])
        faults.append(fault.item())
    assert not any(faults[: 50 * 25])
    assert faults[-1] == Fault.NO_SWINGUP


def test_each_fault_has_ascii_description_and_documented_code():
    manual = (Path(__file__).parent.parent / "docs" / "controller.md").read_text(encoding="utf-8")
    for fault in list(Fault)[1:]:
        assert FAULT_DESCRIPTIONS[fault].isascii()
        assert f"| {fault.value} | `{fault.name}` |" in manual
