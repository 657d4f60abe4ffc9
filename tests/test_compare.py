"""`compare_runs` and the compare command, on hand-written runs whose statistics are known, and on stored runs."""

import json
import math
import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pytest
from helpers import assert_error_line

from sb3_pendulum import compare_runs
from sb3_pendulum.runs import comparison

STORED = Path(__file__).parent / "stored"


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_run(directory, seed=0, mean_return=1.0, held=5, steps=100, env="Env-v0", algorithm="A", is_finished=True):
    """Write a run whose training return rises linearly from 0 to `mean_return`, at 10 steps a second."""
    directory = Path(directory)
    directory.mkdir(parents=True)
    result = {"held": held, "starts": 10, "mean_return": mean_return, "steps": steps, "seconds": steps / 10}
    record = {"format_version": 3, "algorithm": algorithm, "env": env, "seed": seed}
    (directory / "run.json").write_text(json.dumps({**record, "result": result if is_finished else None}))
    rows = [f"{step},{step / 10},{mean_return * step / steps}" for step in range(0, steps + 1, 10)]
    (directory / "progress.csv").write_text("\n".join(["steps,seconds,training_return", *rows]))


def get_run_counts(groups):
    return {group.name: group.run_count for group in compare_runs(groups).groups}


def get_return_series(result, monkeypatch):
    """Return what the plot of `result` would show for the return of its first group, by its x column."""
    plotted = []
    monkeypatch.setattr(comparison, "plot_comparison", lambda tasks, _: plotted.extend(*tasks.values()))
    result.plot("unused.png")
    return {series.x_column: series for series in plotted[0][1] if series.quantity == "return"}


def test_statistics_match_independent_computation():
    returns = [1000, 4, -500, 1, 3, 8, 6, 0]
    for seed, value in enumerate(returns):
        write_run(f"a/{seed}", seed, value, held=10 * (seed < 4))
    (group,) = compare_runs("a").groups
    assert group.mean_return.value == (1 + 3 + 4 + 6) / 4
    samples = np.sort(np.random.default_rng(1).choice(returns, (50_000, 8)))[:, 2:6].mean(axis=1)
    assert np.mean(samples < group.mean_return.low) < 0.03 < np.mean(samples <= group.mean_return.low + 1) + 0.01
    assert np.mean(samples > group.mean_return.high) < 0.03 < np.mean(samples >= group.mean_return.high - 1) + 0.01
    # The 2.5% and 97.5% quantiles of the binomial distribution with n = 8 and p = 0.5 are 1 and 7.
    assert group.success_rate == (0.5, 1 / 8, 7 / 8)
    assert "50% [12%, 88%]" in str(compare_runs("a"))


def test_single_run_has_no_interval():
    write_run("a/0", mean_return=12.5)
    result = compare_runs("a/0/run.json")
    assert math.isnan(result.groups[0].mean_return.low)
    assert str(result).splitlines()[2].split() == ["a", "1", "50%", "12.5", "100", "10.0"]


def test_sources_are_directories_globs_and_named_paths():
    for seed, directory in enumerate(["x/lr=0.1/0", "x/lr=0.1/1", "x/[b]/0", "x/[b]/0/replacement", "x/.hidden/0"]):
        write_run(directory, seed)
    write_run("flat/0", algorithm="A")
    write_run("flat/1", algorithm="B")
    rate_directory, bracket_directory = str(Path("x/lr=0.1")), str(Path("x/[b]"))
    assert get_run_counts("x") == {bracket_directory: 1, rate_directory: 2}
    assert get_run_counts(["x/lr=0.1/0", Path("x/lr=0.1/1"), "x/[b]"]) == {rate_directory: 2, bracket_directory: 1}
    assert get_run_counts(["lr=high=x/lr=0.1", "rest=x/[b]", "rest=flat/*"]) == {"lr=high": 2, "rest": 3}
    assert get_run_counts({"first": "x/*/0", "second": ["flat/0"]}) == {"first": 2, "second": 1}
    assert get_run_counts("flat") == {"flat (A)": 1, "flat (B)": 1}


def test_run_counts_once():
    write_run("a/0")
    with pytest.warns(UserWarning, match="named twice"):
        assert get_run_counts(["a", "a/../a/0"]) == {"a": 1}
    with pytest.raises(ValueError, match="in two groups"):
        compare_runs({"first": "a", "second": "a/0"})
    shutil.copytree("a/0", "a/copy")
    with pytest.warns(UserWarning, match="2 runs of A with seed 0"):
        compare_runs("a")


def test_tasks_are_never_pooled():
    write_run("a/0", env="First-v0")
    write_run("b/0", env="Second-v0")
    with pytest.warns(UserWarning, match="not comparable"):
        tables = str(compare_runs(["a", "b"])).split("\n\n")
    assert [table.splitlines()[0] for table in tables[:2]] == ["First-v0", "Second-v0"]
    with pytest.raises(ValueError, match="mixes tasks"):
        compare_runs({"both": ["a", "b"]})


def test_finished_run_keeps_last_value_and_unfinished_run_is_excluded(monkeypatch):
    write_run("a/0", 0, mean_return=10, steps=100)
    write_run("a/1", 1, mean_return=40, steps=200)
    write_run("a/2", 2, mean_return=1e6, steps=20, is_finished=False)
    result = compare_runs("a")
    assert "2 (+1 unfinished)" in str(result)
    series = get_return_series(result, monkeypatch)
    for band, scale in ((series["steps"].band, 1), (series["seconds"].band, 0.1)):
        assert np.interp(scale * np.array([50, 100, 200]), band.x, band.value) == pytest.approx([7.5, 15, 25])
        assert (band.low[-1], band.high[-1]) == (10, 40)


def test_unfinished_group_ends_with_shortest_run(monkeypatch):
    write_run("a/0", 0, steps=100, is_finished=False)
    write_run("a/1", 1, steps=30, is_finished=False)
    result = compare_runs("a")
    assert result.groups[0].mean_return is None
    assert get_return_series(result, monkeypatch)["steps"].band.x[-1] == 30


@pytest.mark.parametrize("name", sorted(path.parent.name for path in STORED.glob("*/run.json")))
def test_stored_run_compares(name, monkeypatch):
    stored = json.loads((STORED / name / "run.json").read_text())["result"]
    result = compare_runs(STORED / name)
    (group,) = result.groups
    series = get_return_series(result, monkeypatch)["steps"]
    if stored is None:
        assert (group.run_count, group.unfinished_count) == (0, 1)
        assert series.band is not None or "planned" not in name
    else:
        assert group.success_rate.value == stored["held"] / stored["starts"]
        assert (group.mean_return and group.mean_return.value) == stored.get("mean_return")
        assert series.final_x.value == stored["steps"]


def test_formats_and_recipes_of_one_task_share_a_table():
    groups = compare_runs({name: STORED / name for name in ("format_1", "format_1_reference", "format_3")}).groups
    assert {group.task for group in groups} == {"swingup (1 link, default)"}


def test_command_keeps_labels_as_text(cli):
    labels = ["_lr $\\bad{$", "[bold]a_b[/bold] :smile:"]
    for index in range(2):
        write_run(f"{index}/0", env="$\\bad{$")
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        status, output, _ = cli("compare", f"{labels[0]}=0", f"{labels[1]}=1", "--out", "plot.svg")
    texts = {element.text for element in ElementTree.parse("plot.svg").iter()}
    assert status == 0
    assert all(label in output and label in texts for label in [*labels, "$\\bad{$"])


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["missing"], "missing does not exist"),
        (["empty"], "empty contains no run.json"),
        (["name="], "name=path"),
        (["damaged"], "run.json is damaged"),
        (["text"], "progress.csv has cells that are not numbers"),
        (["a", "--out", "plot.txt"], "must end in .png"),
        (["a", "--out", "user.png"], "--overwrite"),
    ],
)
def test_command_rejects_bad_input(cli, arguments, expected):
    for name in ("a", "damaged", "text"):
        write_run(name)
    Path("empty").mkdir()
    Path("damaged/run.json").write_text("[]")
    Path("text/progress.csv").write_text("steps\nmany")
    Path("user.png").write_text("user data")
    assert_error_line(cli("compare", *arguments), expected)
    assert Path("user.png").read_text() == "user data"


def test_comparison_loads_no_torch():
    code = "import sys; from sb3_pendulum import compare_runs; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
