"""The shipped swing-up policies: the trial of `controller.onnx` on the tests' derivation, and their robustness."""

from common import parse_options, print_table, run_missing_cases
from independent import run_independent_trial

from sb3_pendulum import Rig, load_pretrained
from sb3_pendulum.evaluation.disturbances import list_disturbances
from sb3_pendulum.evaluation.robustness import sweep_policy

DISTURBANCES = list_disturbances(Rig(1))
MAX_ROBUST_LINK_COUNT = 5


def evaluate_shipped_policy(links):
    policy = load_pretrained(links)
    held_counts = {name: [] for name in DISTURBANCES}
    if links <= MAX_ROBUST_LINK_COUNT:
        for row in sweep_policy(policy, Rig(links)):
            if row.amount:
                held_counts[row.name].append(row.success_count)
    return {"trial": run_independent_trial(policy, Rig(links)), "held": held_counts}


def print_robustness(runs):
    rows = []
    for name, disturbance in DISTURBANCES.items():
        amounts = [amount for amount in disturbance.levels if amount]
        cells = [amounts, *(run["held"][name] for run in runs)]
        rows.append([f"{name} ({disturbance.unit})", *(", ".join(map(str, cell)) for cell in cells)])
    print_table(["disturbance", "amounts", *(run["links"] for run in runs)], rows)


if __name__ == "__main__":
    args = parse_options(__doc__, links=list(range(1, 9)))
    cases = [{"links": links} for links in args.links]
    runs = run_missing_cases(evaluate_shipped_policy, cases, args.results / "shipped.jsonl", args.jobs)
    runs.sort(key=lambda run: run["links"])
    header = ["links", "swung up of 50", "recovered of 100", "left the rail"]
    print_table(header, [[run["links"], *run["trial"]] for run in runs])
    print_robustness([run for run in runs if run["links"] <= MAX_ROBUST_LINK_COUNT])
