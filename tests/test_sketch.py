import sys
from pathlib import Path
from unittest.mock import Mock

import arduino_builds
import mega
import pytest
from arduino_builds import build_sketch, edit_wiring
from helpers import assert_error_line

from sb3_pendulum import Rig
from sb3_pendulum.hardware.protocol import BoardFault, BoardState, Request

RIGS = Path(__file__).parent.parent / "examples" / "rigs"
STEPPER = RIGS / "stepper_single.toml"
VOLTAGE = RIGS / "quanser_ip02.toml"
STORED = Path(__file__).parent / "stored"
STEPPER_RUN = STORED / "format_2"
SKETCH = Path("sketch")

requires_toolchain = pytest.mark.skipif(
    not arduino_builds.is_toolchain_installed(), reason="arduino-mk or arduino-core-avr is not installed"
)


@pytest.fixture
def skip_firmware_trial(monkeypatch):
    monkeypatch.setattr("sb3_pendulum.evaluation.dispatch.evaluate_controller", Mock(return_value=Mock(solved=True)))


@pytest.fixture
def write_sketch(cli):
    return lambda *arguments: cli("firmware", *arguments, "--out", SKETCH)


@pytest.fixture(scope="module")
def harness(tmp_path_factory):
    if not mega.is_simavr_library_installed():
        pytest.skip("libsimavr-dev is not installed")
    return mega.compile_harness(tmp_path_factory.mktemp("harness"))


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def boot_mega(harness, rig_path):
    image_path, warnings = build_sketch(SKETCH.absolute())
    assert warnings == []
    board = mega.Mega(harness, image_path, Rig.of(rig_path))
    while board.time < 0.05:
        board.run_slice()
        assert not board.is_drive_enabled
    assert board.signals.step_count == board.duty_cycle == 0
    return board


@pytest.mark.usefixtures("skip_firmware_trial")
def test_rewriting_keeps_edited_wiring_and_removes_stale_controller(write_sketch):
    assert write_sketch("--rig", STEPPER)[0] == 0
    names = set(read_files(SKETCH))
    edit_wiring(SKETCH, DIRECTION_PIN=30, BAUD_RATE=1000000)
    wiring = (SKETCH / "wiring.h").read_text()

    status, output, errors = write_sketch(STEPPER_RUN, "--overwrite")
    assert status == 0
    assert "wiring.h: kept" in output
    assert "1000000 baud" in output
    assert "a Mega is too slow" in errors
    assert set(read_files(SKETCH)) == names | {"controller.c", "controller.h"}

    status, output, _ = write_sketch("--rig", STEPPER)
    assert status == 0
    assert "controller.c: removed" in output
    assert set(read_files(SKETCH)) == names
    assert (SKETCH / "wiring.h").read_text() == wiring
    assert_error_line(write_sketch("--rig", STEPPER, "--baud", "250k"), "set its BAUD_RATE to 250000")


def test_unedited_wiring_follows_the_rig_and_keeps_its_baud(write_sketch):
    write_sketch("--rig", STEPPER, "--baud", "250k")
    assert write_sketch("--rig", VOLTAGE)[::2] == (0, "")
    wiring = (SKETCH / "wiring.h").read_text()
    assert "#define DRIVE_SIGNALS PWM_DIRECTION" in wiring
    assert "#define BAUD_RATE 250000" in wiring


def test_edited_source_is_replaced_only_with_overwrite(write_sketch):
    write_sketch("--rig", STEPPER)
    (SKETCH / "drive.cpp").write_text("// mine")
    files = read_files(SKETCH)
    assert_error_line(write_sketch("--rig", VOLTAGE), "drive.cpp")
    assert read_files(SKETCH) == files
    assert write_sketch("--rig", VOLTAGE, "--overwrite")[0] == 0
    assert (SKETCH / "drive.cpp").read_text() != "// mine"


def test_ino_file_follows_the_directory_name(cli, write_sketch, monkeypatch):
    write_sketch("--rig", STEPPER)
    monkeypatch.chdir(SKETCH.rename("desk-2"))
    assert cli("firmware", "--rig", STEPPER, "--out", ".")[0] == 0
    assert list(Path().glob("*.ino")) == [Path("desk-2.ino")]


@pytest.mark.parametrize(
    ("arguments", "expected_text"),
    [
        (["--out", "sketch"], "give --rig FILE"),
        (["--rig", STEPPER, "--out", "my sketch"], "'my sketch'"),
        (["--rig", STEPPER, "--out", "Aux"], "'Aux'"),
        (["--rig", STEPPER, "--out", "sketch", "--baud", 57600], "cannot carry"),
        (["--rig", "absent.toml", "--out", "sketch"], "absent.toml"),
        ([STORED / "format_3_equilibria", "--out", "sketch"], "needs a goal"),
        ([STORED / "format_1", "--out", "sketch"], "a board reads encoders"),
    ],
)
def test_bad_input_is_rejected_and_writes_nothing(cli, arguments, expected_text):
    assert_error_line(cli("firmware", *arguments), expected_text)
    assert list(Path().iterdir()) == []


def test_missing_module_names_the_extra(write_sketch, monkeypatch):
    monkeypatch.setitem(sys.modules, "cobs", None)
    assert_error_line(write_sketch("--rig", STEPPER), '"hardware" extra')


@pytest.mark.parametrize(
    ("arguments", "expected_text"),
    [
        (["--rig", STEPPER, "--baud", 230400], "by 3.5%"),
        (["--rig", RIGS / "graichen_double.toml"], "110,000 steps a second"),
        (["--rig", RIGS / "graichen_double.toml"], "even period at 250 Hz"),
    ],
)
def test_limits_of_a_mega_give_a_warning(write_sketch, arguments, expected_text):
    status, _, errors = write_sketch(*arguments)
    assert status == 0
    assert expected_text in errors


def test_controller_that_fails_its_trial_is_an_error(write_sketch, monkeypatch):
    monkeypatch.setattr("sb3_pendulum.evaluation.dispatch.evaluate_controller", Mock(return_value=Mock(solved=False)))
    status, _, errors = write_sketch(STEPPER_RUN)
    assert status == 1
    assert "fails the trial" in errors


@requires_toolchain
@pytest.mark.parametrize(
    ("rig_path", "wiring", "expected_text"),
    [
        (STEPPER, {"DRIVE_SIGNALS": "PWM_DIRECTION"}, "an acceleration drive needs STEP_DIRECTION"),
        (STEPPER, {"LINK_ENCODERS": "QUADRATURE(2, 6)"}, "needs two interrupt pins"),
        (STEPPER, {"LINK_ENCODERS": "AS5600, AS5600"}, "at most one link"),
        (STEPPER, {"ENABLE_PIN": 3}, "the same pin"),
        (STEPPER, {"BAUD_RATE": 57600}, "BAUD_RATE of at least"),
        (VOLTAGE, {"DRIVE_PIN": 6}, "needs DRIVE_PIN 11"),
        (VOLTAGE, {"LINK_ENCODERS": "AS5600", "BASE_ENCODER": "QUADRATURE(20, 21)"}, "SDA and SCL"),
    ],
)
def test_impossible_wiring_is_a_compile_error(write_sketch, rig_path, wiring, expected_text):
    write_sketch("--rig", rig_path)
    edit_wiring(SKETCH, **wiring)
    with pytest.raises(RuntimeError, match=f"static assertion failed: wiring.h: .*{expected_text}"):
        arduino_builds.check_wiring(SKETCH)


@requires_toolchain
@pytest.mark.parametrize("rig_name", ["glueck_triple", "qube_servo2", "stepper_rotary"])
def test_default_wiring_is_possible(write_sketch, rig_name):
    assert write_sketch("--rig", RIGS / f"{rig_name}.toml")[0] == 0
    arduino_builds.check_wiring(SKETCH)


@requires_toolchain
def test_stepper_image_counts_steps_and_edges_and_stops_on_a_hang(write_sketch, harness):
    write_sketch("--rig", STEPPER)
    edit_wiring(SKETCH, END_SWITCH_PIN="NO_PIN")
    board = boot_mega(harness, STEPPER)
    board.start_drive()
    board.command = -4.0
    board.run_for(0.1)
    board.command = 0.0
    board.run_for(0.02)
    start_count = board.signals.step_count
    for _ in range(100):
        board.counts[0] += 82
        board.run_slice()
    assert (board.signals.step_count - start_count) * 2.5e-5 / 0.1 == pytest.approx(-0.4, rel=0.05)
    assert board.signals.min_pulse_cycles / mega.CLOCK_HZ >= 2e-6
    # Handlers that nest would take more.
    assert mega.RAM_END - board.signals.min_stack_pointer < 256

    board.toggle_hang()
    board.run_for(0.04)
    stop_count = board.signals.step_count
    assert not board.is_drive_enabled
    board.toggle_hang()
    board.run_for(0.05)
    assert not board.is_drive_enabled
    assert board.samples[-1].fault == BoardFault.RESET
    assert board.samples[-1].counts == (stop_count, 8200)


@requires_toolchain
def test_pwm_image_unwraps_an_as5600_and_reports_its_failure(write_sketch, harness):
    write_sketch("--rig", VOLTAGE)
    edit_wiring(SKETCH, LINK_ENCODERS="AS5600")
    board = boot_mega(harness, VOLTAGE)
    for angle in range(0, -10_001, -100):
        board.signals.as5600_angle = angle % 4096
        board.counts[1] += 30
        board.run_slice()
    board.request = Request.STOP
    board.run_for(0.02)
    assert board.samples[-1].counts == (3030, -10_000)
    assert board.description.absolute_mask == 1

    board.request = Request.RUN
    board.run_until(lambda: board.samples[-1].command < 0, 1)
    assert board.is_drive_enabled
    assert board.duty_cycle == pytest.approx(board.samples[-1].command / 6, abs=0.005)
    board.signals.as5600_angle = -1
    board.run_until(lambda: not board.is_drive_enabled, 1)
    assert board.duty_cycle == 0
    assert board.samples[-1].fault == BoardFault.SENSOR

    # One repetition of the code takes half a second for each flash, and three more such times.
    levels = [board.run_for(0.05) or board.is_led_on for _ in range(10 * (BoardFault.SENSOR + 3) + 3)]
    assert "".join(map(str, map(int, levels))).count("01") == BoardFault.SENSOR


@requires_toolchain
@pytest.mark.usefixtures("skip_firmware_trial")
def test_image_with_controller_and_no_button_starts_by_itself(write_sketch, harness):
    write_sketch(STEPPER_RUN)
    edit_wiring(SKETCH, START_BUTTON_PIN="NO_PIN", ENABLE_PIN="NO_PIN", STATUS_LED_PIN="NO_PIN")
    board = boot_mega(harness, STEPPER)
    board.run_until(lambda: board.samples[-1].state == BoardState.HOMING, 6)
    assert board.time == pytest.approx(5, abs=0.05)


@requires_toolchain
def test_portable_path_steps_a_motor_that_has_an_encoder(write_sketch, harness):
    write_sketch("--rig", STEPPER)
    edit_wiring(SKETCH, BASE_ENCODER="QUADRATURE(18, 19)", STEPS_PER_COUNT=0.1, END_SWITCH_PIN="NO_PIN")
    with (SKETCH / "wiring.h").open("a") as file:
        file.write("#define BOARD_HAS_AVR_TIMERS 0\n")
    board = boot_mega(harness, STEPPER)
    run_slice = board.run_slice

    def follow_steps():
        board.counts[1] += max(-8, min(8, 10 * board.signals.step_count - board.counts[1]))
        run_slice()

    board.run_slice = follow_steps
    board.start_drive(timeout=2)
    board.command = 1.0
    board.run_for(0.1)
    board.command = 0.0
    board.run_for(0.22)
    counts = [sample.counts[0] for sample in board.samples]
    assert (counts[-1] - counts[-41]) * 2.5e-5 / 0.2 == pytest.approx(0.1, rel=0.1)
