"""The C form of the independent derivation, against its NumPy form."""

import shutil
from pathlib import Path

import compiled_chain
import numpy as np
import pytest
from lagrange import Bench, get_standard_amounts, sample_trial_states

from sb3_pendulum import Rig

RIG_PATHS = sorted((Path(__file__).parent.parent / "examples" / "rigs").glob("*.toml"))


@pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")
@pytest.mark.parametrize("rig_path", RIG_PATHS, ids=lambda path: path.stem)
def test_compiled_bench_matches_numpy(rig_path, monkeypatch):
    rig = Rig.of(rig_path).updated(link_drag=1e-4)
    rng = np.random.default_rng(0)
    states = sample_trial_states(rig, 1, 3, rng)
    commands = rng.uniform(-1, 1, (10, len(states))) * rig.max_command
    final_states = []
    for numpy_call_count in (np.inf, 0):
        monkeypatch.setattr(compiled_chain, "NUMPY_CALL_COUNT", numpy_call_count)
        bench = Bench(rig, states, imperfections=get_standard_amounts(rig))
        for row in commands:
            bench.step(row)
        assert bool(bench.chain.compiled_functions) == (numpy_call_count == 0)
        final_states.append(bench.states)
    np.testing.assert_allclose(*final_states, rtol=1e-9, atol=1e-9)
