"""Logs of the independent derivation, as a user would record them."""

import numpy as np
import pandas as pd
from lagrange import Bench


def create_hanging_bench(rig, **options):
    return Bench(rig, [[0, *[np.pi] * rig.links, *[0] * (1 + rig.links)]], **options)


def record_log(bench, compute_command, step_count):
    """Log the true time, the raw readings and the result of `compute_command(step, readings)`."""
    rows = []
    for step in range(step_count):
        readings = bench.readings()[0]
        command = float(compute_command(step, readings))
        rows.append([bench.times[0], *readings, command])
        bench.step(np.array([command]))
    return pd.DataFrame(rows, columns=["time", "x", *(f"angle{i + 1}" for i in range(bench.rig.links)), "command"])


def record_excitation(bench, excitation):
    """Play `excitation` with its feedback, on a speed from the difference of two readings."""
    previous_x = bench.readings()[0, 0]

    def compute_command(step, readings):
        nonlocal previous_x
        speed = (readings[0] - previous_x) / bench.rig.period
        previous_x = readings[0]
        return excitation.compute_command(step, readings[0], speed)

    return record_log(bench, compute_command, len(excitation))


def record_free_swing(rig, release_angle, seconds, lift_seconds=0, **options):
    """The straight chain on a fixed cart, released at this angle from hanging. A hand may first lift and hold it."""
    fixed_rig = rig.updated(drive="acceleration", max_acceleration=1)
    bench = Bench(fixed_rig, [[0, *[np.pi + release_angle] * rig.links, *[0] * (1 + rig.links)]], **options)
    log = record_log(bench, lambda *_: 0, round(seconds * rig.control_rate)).drop(columns=["x", "command"])
    times = np.arange(-round(lift_seconds * rig.control_rate), 0) * rig.period
    lift = log.iloc[[0] * len(times)].assign(time=times)
    if lift_seconds:
        lowered_fractions = 0.5 + 0.5 * np.cos(np.pi * np.minimum(2 + 2 * times / lift_seconds, 1))
        lift["angle1"] -= lowered_fractions * release_angle / rig.angle_scale[0]
    return pd.concat([lift, log], ignore_index=True)
