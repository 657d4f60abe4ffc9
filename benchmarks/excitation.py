"""The excitation in open loop and with its feedback, on the tests' independent derivation with all imperfections."""

import numpy as np
from common import EXAMPLE_RIGS, group_rows, list_example_rigs, parse_options, print_table, run_missing_cases
from independent import lagrange, sample_rig
from whole_loop import tape_measure

from sb3_pendulum import Rig
from sb3_pendulum.sysid.excitation import design_excitation

#: The factor on the reading of x in each mode. A reversed motor is the mirror image of a reversed encoder.
READING_FACTORS = {"open loop": 1, "feedback": 1, "wrong sign": -1, "x reads double": 2, "x reads half": 0.5}
#: A stopped acceleration drive ramps its own speed down at this rate, in 1/s. The other drives get a command of 0.
STOPPING_RATE = 25


def play_excitations(true_rig, excitations, bench_seed):
    """Play each excitation in each mode, as the firmware in the docs does. Return a list of metrics for each mode."""
    mode_count = len(READING_FACTORS)
    tables = [excitation.to_columns() for excitation in excitations] * mode_count
    columns = {title: np.column_stack([table[title] for table in tables]) for title in tables[0]}
    factors = np.repeat(list(READING_FACTORS.values()), len(excitations))
    has_feedback = np.repeat([mode != "open loop" for mode in READING_FACTORS], len(excitations))
    links = true_rig.links
    # Each excitation has the same imperfections in all modes, apart from the samples of the jitter.
    amounts = lagrange.get_standard_amounts(true_rig)
    errors = lagrange.sample_errors(amounts, len(excitations), links, np.random.default_rng(bench_seed))
    errors = {name: np.concatenate([values] * mode_count) for name, values in errors.items()}
    states = [[0, *[np.pi] * links, *[0] * (1 + links)]] * len(tables)
    bench = lagrange.Bench(true_rig, states, bench_seed, exact_errors=errors)
    previous_x, rail_used, impact_speeds, error_ratios, squared_commands, squared_angles = np.zeros((6, len(tables)))
    is_stopped = np.zeros(len(tables), bool)
    for step in range(len(excitations[0])):
        row = {title: values[step] for title, values in columns.items()}
        readings = bench.readings()
        x = factors * readings[:, 0]
        # Dividing by the nominal period turns the jitter into noise on the speed.
        speeds = (x - previous_x) / true_rig.period
        previous_x = x
        position_errors = row["x_reference"] - x
        feedback = row["position_gain"] * position_errors + row["speed_gain"] * (row["speed_reference"] - speeds)
        error_ratios = np.maximum(error_ratios, np.abs(position_errors) / row["error_limit"])
        is_stopped |= has_feedback & (error_ratios > 1)
        true_speeds = bench.states[:, 1 + links]
        stop_commands = -STOPPING_RATE * true_speeds if true_rig.drive == "acceleration" else 0
        commands = np.where(is_stopped, stop_commands, row["command"] + has_feedback * feedback)
        commands = np.clip(commands, -true_rig.max_command, true_rig.max_command)
        squared_commands += commands**2
        squared_angles += (np.remainder(readings[:, 1] + np.pi, 2 * np.pi) - np.pi) ** 2
        impact_speeds = np.where(rail_used < 1, np.abs(true_speeds), impact_speeds)
        bench.step(commands)
        rail_used = np.maximum(rail_used, np.abs(bench.states[:, 0] + bench.cart_offsets) / true_rig.half_rail)
    metrics = {
        "rail_used": rail_used,
        "impact_speed": np.where(rail_used < 1, 0, impact_speeds),
        "error_ratio": error_ratios,
        "stopped": is_stopped.astype(int),
        "command_rms": np.sqrt(squared_commands / len(excitations[0])) / true_rig.max_command,
        "angle_rms": np.sqrt(squared_angles / len(excitations[0])),
    }
    return {
        mode: {name: values.reshape(mode_count, -1)[index].round(3).tolist() for name, values in metrics.items()}
        for index, mode in enumerate(READING_FACTORS)
    }


def measure_case(rig, first_seed, seed_count, seconds):
    """`rig` is the name of an example rig, or an index of `sample_rig`. `excite` gets only its tape measure."""
    true_rig = sample_rig(rig) if isinstance(rig, int) else Rig.of(EXAMPLE_RIGS / f"{rig}.toml")
    excitations = [
        design_excitation(tape_measure(true_rig, np.random.default_rng(seed)), seconds, seed)
        for seed in range(first_seed, first_seed + seed_count)
    ]
    bench_seed = first_seed + (rig if isinstance(rig, int) else 0)
    group = f"random, {true_rig.drive} drive" if isinstance(rig, int) else rig
    return {"group": group, **play_excitations(true_rig, excitations, bench_seed)}


def collect_values(rows, mode, name):
    return np.concatenate([row[mode][name] for row in rows])


def count_impacts(rows, mode):
    rail_used = collect_values(rows, mode, "rail_used")
    return f"{np.sum(rail_used >= 1)} of {len(rail_used)}"


def format_median_ratio(rows, name):
    return f"{np.median(collect_values(rows, 'feedback', name) / collect_values(rows, 'open loop', name)):.2f}"


def print_results(rows):
    print_table(
        [
            *("rig", "end stop in open loop", "with feedback", "stopped by the limit", "most of the rail used"),
            *("largest error / limit", "RMS command / open loop's", "RMS angle1 / open loop's"),
        ],
        [
            [
                group,
                count_impacts(runs, "open loop"),
                count_impacts(runs, "feedback"),
                collect_values(runs, "feedback", "stopped").sum(),
                f"{collect_values(runs, 'feedback', 'rail_used').max():.0%}",
                f"{collect_values(runs, 'feedback', 'error_ratio').max():.2f}",
                format_median_ratio(runs, "command_rms"),
                format_median_ratio(runs, "angle_rms"),
            ]
            for (group,), runs in group_rows(rows, "group").items()
        ],
    )
    print_table(
        ["mistake", "stopped by the limit", "end stop", "fastest impact, m/s"],
        [
            [
                mode,
                collect_values(rows, mode, "stopped").sum(),
                count_impacts(rows, mode),
                f"{collect_values(rows, mode, 'impact_speed').max():.2f}",
            ]
            for mode, factor in READING_FACTORS.items()
            if factor != 1
        ],
    )


if __name__ == "__main__":
    examples = list_example_rigs("cart")
    args = parse_options(__doc__, examples=examples, random_count=9, first_seed=0, seed_count=8, seconds=60)
    options = {"first_seed": args.first_seed, "seed_count": args.seed_count, "seconds": args.seconds}
    rigs = [*args.examples, *range(args.first_seed, args.first_seed + args.random_count)]
    cases = [{"rig": rig, **options} for rig in rigs]
    results = run_missing_cases(measure_case, cases, args.results / "excitation.jsonl", args.jobs)
    print_results([row for row in results if any(case.items() <= row.items() for case in cases)])
