"""Each hardware fault on the example rigs of one and two links, through `controller.onnx` on the tests' derivation."""

from collections import Counter
from functools import partial

from common import EXAMPLE_RIGS, group_rows, list_example_rigs, parse_options, print_table, run_missing_cases
from independent import create_onnx_session

# isort: split
# `independent` puts the tests' directory on the path.
from rig_faults import MAX_DETECTION_SECONDS, FaultKind, measure_faults, summarize_outcomes

from sb3_pendulum import Rig, train_swingup
from sb3_pendulum.evaluation.model_inspection import require_policy_spec
from sb3_pendulum.runs.run_directory import StoredRun

_MAX_LINK_COUNT = 2
#: An acceleration drive meets these kinds a second time, as a stepper that is given the `speed` output.
_STEPPER_KINDS = [FaultKind.NONE, FaultKind.POSITION_FROZEN, FaultKind.BRIEF_STALL_STEP_COUNT]


def measure_rig(rig, seed, repeats, seconds):
    """`rig` is the name of an example rig, which is trained first, or else the path of a stored run."""
    if rig in list_example_names():
        model = train_swingup(rig=Rig.of(EXAMPLE_RIGS / f"{rig}.toml"), seed=seed, trial=True)
    else:
        model = StoredRun.open(rig).load_policy()
    nominal_rig = require_policy_spec(model).require_rig()
    measure = partial(
        measure_faults, create_onnx_session(model), nominal_rig, repeats=repeats, seed=seed, seconds=seconds
    )
    summaries = summarize_outcomes(measure())
    if nominal_rig.drive == "acceleration":
        stepper_summaries = summarize_outcomes(measure(_STEPPER_KINDS, uses_speed=True))
        summaries |= {f"{name}, given speed": summary for name, summary in stepper_summaries.items()}
    return {"faults": summaries}


def list_example_names():
    return [
        name for name in list_example_rigs("cart") if Rig.of(EXAMPLE_RIGS / f"{name}.toml").links <= _MAX_LINK_COUNT
    ]


def format_fault_row(name, runs):
    summaries = [run["faults"][name] for run in runs]
    episode_count = sum(run["repeats"] for run in runs)
    shares = {
        key: f"{sum(summary[key] for summary in summaries) / episode_count:.1%}"
        for key in ("correct", "in_time", "harmless_misses", "on_rail", "balanced")
    }
    code_counts = sum((Counter(summary["codes"]) for summary in summaries), Counter())
    expects_fault = summaries[0]["expected_code"] != 0
    return [
        name.replace("_", " "),
        shares["correct"],
        shares["in_time"] if expects_fault else "",
        shares["harmless_misses"] if expects_fault else "",
        shares["on_rail"],
        f"{1000 * max(summary['max_final_speed'] for summary in summaries):.0f}" if expects_fault else "",
        "" if expects_fault else shares["balanced"],
        ", ".join(f"{code}: {count}" for code, count in code_counts.most_common()),
    ]


if __name__ == "__main__":
    description = f"{__doc__} --runs takes the paths of stored runs, which replace --rigs and need no training."
    args = parse_options(description, seeds=[0], rigs=list_example_names(), runs=[""], repeats=100, seconds=30.0)
    rigs = [path for path in args.runs if path] or args.rigs
    settings = {"repeats": args.repeats, "seconds": args.seconds}
    cases = [{"rig": rig, "seed": seed, **settings} for seed in args.seeds for rig in rigs]
    rows = run_missing_cases(measure_rig, cases, args.results / "faults.jsonl", args.jobs)
    rows = [row for row in rows if row["rig"] in rigs and settings.items() <= row.items()]
    header = [
        "correct code",
        f"within {MAX_DETECTION_SECONDS} s",
        "missed without harm",
        "off the end stop",
        "largest final speed, mm/s",
    ]
    for (rig,), runs in group_rows(rows, "rig").items():
        print_table([rig, *header, "balances", "codes"], [format_fault_row(name, runs) for name in runs[0]["faults"]])
