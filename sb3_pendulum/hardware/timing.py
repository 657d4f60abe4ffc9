"""The timing of a board's loop and of its connection, from a series of samples."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sb3_pendulum.hardware.protocol import CLOCK_MODULUS, SEQUENCE_MODULUS, Sample


class Timing(NamedTuple):
    """All durations are in seconds.

    Attributes:
        rate: The samples that the board takes in a second of the PC's clock.
        clock_factor: The PC's seconds in one of the board's.
        jitter: The largest difference of a period from the mean one, as a fraction of that.
        round_trip: The mean time from a sample to the arrival of its command at the board.
        max_round_trip: The longest one.
        delay: What the connection adds to the loop's delay: the round trip, and half of any longer hold than a period.
        lost_fraction: Of the samples.
    """

    rate: float
    clock_factor: float
    jitter: float
    round_trip: float
    max_round_trip: float
    delay: float
    lost_fraction: float

    def __str__(self) -> str:
        return (
            f"{self.rate:.4g} Hz with a jitter of {self.jitter:.0%}; round trip {1000 * self.round_trip:.1f} ms (at "
            f"most {1000 * self.max_round_trip:.1f}); delay {1000 * self.delay:.1f} ms; {self.lost_fraction:.1%} of "
            "the samples lost"
        )


def _compare_clocks(board_times: np.ndarray, arrival_times: np.ndarray) -> float:
    """Batches and a busy PC only delay arrivals, so the least delayed ones of the first and the last third are used."""
    first_third, _, last_third = np.array_split(np.arange(len(board_times)), 3)
    latencies = arrival_times - board_times
    first, last = (indices[latencies[indices].argmin()] for indices in (first_third, last_third))
    return (arrival_times[last] - arrival_times[first]) / (board_times[last] - board_times[first])


def measure_timing(samples: Sequence[Sample], arrival_times: Sequence[float]) -> Timing:
    """`samples` are consecutive ones that the PC has answered, and `arrival_times` are by the PC's clock."""
    sequences, times, command_sequences, round_trips = np.array(
        [(sample.sequence, sample.time, sample.command_sequence, sample.round_trip) for sample in samples]
    ).T
    steps = np.diff(sequences) % SEQUENCE_MODULUS
    periods = np.diff(times) % CLOCK_MODULUS / steps
    board_times = 1e-6 * ((times - times[0]) % CLOCK_MODULUS)
    period = board_times[-1] / steps.sum()
    clock_factor = _compare_clocks(board_times, np.array(arrival_times))
    holds = np.diff(command_sequences) % SEQUENCE_MODULUS
    # A longer hold covers more of the time, so the mean is weighted by the hold.
    mean_hold = (holds**2).sum() / max(holds.sum(), 1)
    round_trip = 1e-6 * round_trips.mean()
    return Timing(
        rate=float(1 / (clock_factor * period)),
        clock_factor=float(clock_factor),
        jitter=float(np.abs(periods / periods.mean() - 1).max()),
        round_trip=float(round_trip),
        max_round_trip=float(1e-6 * round_trips.max()),
        delay=float(round_trip + period * max(mean_hold - 1, 0) / 2),
        lost_fraction=float(1 - len(steps) / steps.sum()),
    )
