"""The necessary conditions on a rig, and the advice for one that violates them."""

from pathlib import Path

import pytest

from sb3_pendulum import Rig
from sb3_pendulum.model.feasibility import find_feasibility_violations

RIGS_DIRECTORY = Path(__file__).parent.parent / "examples" / "rigs"


@pytest.mark.parametrize(
    ("changes", "advice"),
    [
        ({"action_delay": 0.12}, "lower action_delay from 0.12 to at most"),
        ({"control_rate": 10}, "raise control_rate from 10 to at least"),
        ({"encoder_counts": 32}, "raise encoder_counts from 32 to at least"),
        ({"angle_noise": 0.1}, "lower angle_noise from 0.1 to at most"),
        ({"max_acceleration": 0.5}, "raise max_acceleration from 0.5 to at least"),
        ({"max_speed": 0.05}, "raise max_speed from 0.05 to at least"),
        ({"link_length": 3, "link_com": 1.5, "rail_length": 0.2}, "raise rail_length from 0.2 to at least"),
    ],
)
def test_feasibility_advice_resolves_violation(changes, advice):
    rig = Rig.of(RIGS_DIRECTORY / "glueck_triple.toml").updated(**changes)
    (message,) = find_feasibility_violations(rig)
    verb, key, *_ = advice.split()
    advised_value = float(message.split(advice)[1].split()[0])
    corrected_rig = rig.updated(**{key: advised_value * (1.05 if verb == "raise" else 1)})
    assert not any(key in violation for violation in find_feasibility_violations(corrected_rig))


def test_train_command_rejects_infeasible_rig_before_writing_files(cli):
    Path("rig.toml").write_text("motor_force = 1\ncart_dry_friction = 1.5")
    status, _, errors = cli("train", "--rig", "rig.toml")
    assert status == 1
    assert "raise motor_force from 1 to at least 2.1 N" in errors
    assert not Path("runs").exists()
