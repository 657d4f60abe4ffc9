import re
import runpy
import sys
from pathlib import Path

import pytest

from sb3_pendulum import evaluate_swingup

EXAMPLES_DIRECTORY = Path(__file__).parent.parent / "examples"
#: For each example, arguments that shorten its run, and a pattern that its output must contain.
EXAMPLE_CASES = {
    "train_reference.py": (["8192"], "three_links.mp4"),
    "train_fast.py": (["1"], "one episode's return: 1"),
    "score_saved.py": ([str(Path(__file__).parent / "stored" / "format_1" / "policy.zip")], ": solved"),
    "vector_env.py": ([], "steps a second"),
    "stock_ppo.py": (["8192"], "mean return"),
    "tqc.py": (["2200"], "mean return"),
    "own_reward.py": (["1", "0", "0.3"], r"(?s)own reward: .*: solved.* needs \d\d% of the energy"),
    "plan.py": (["3"], "held 50 of 50"),
    "equilibria.py": (["1"], "2 of 2 moves"),
    "controller.py": ([], "upright after 20 s: True"),
    "classics.py": (["5000"], "Sarsa: its path earns"),
}


@pytest.mark.parametrize("name", sorted(path.name for path in EXAMPLES_DIRECTORY.glob("*.py")))
def test_example_prints_expected_output(name, tmp_path, monkeypatch, capsys):
    arguments, expected_pattern = EXAMPLE_CASES[name]
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [name, *arguments])
    namespace = runpy.run_path(str(EXAMPLES_DIRECTORY / name), run_name="__main__")
    output = capsys.readouterr().out
    assert re.search(expected_pattern, output)
    if name in ("stock_ppo.py", "tqc.py"):
        # This run is too short to solve the task, so check that it took gradient steps and printed its model's score.
        model = namespace["model"]
        assert getattr(model, "actor", model.policy).optimizer.state
        assert str(evaluate_swingup(model)) in output
