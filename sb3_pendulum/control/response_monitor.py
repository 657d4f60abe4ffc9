"""Detection of a part that is reversed, frozen or dead, from each sensor's response to the drive."""

from typing import NamedTuple

import numpy as np

from sb3_pendulum.control.estimator import Estimate
from sb3_pendulum.control.fault_detection import Fault
from sb3_pendulum.control.slip_detector import Differences
from sb3_pendulum.control.stall_detector import StallDetector, StallState
from sb3_pendulum.model.dynamics import PendulumDynamics
from sb3_pendulum.model.imperfections import get_standard_imperfections
from sb3_pendulum.model.joint_coordinates import compute_reading_stds, to_joint_coordinates
from sb3_pendulum.model.state import Array

#: In units of the fundamental frequency: the rates of the low-pass filter, of the high-pass filter that removes an
#: angle's error, and at which the regressions forget.
_FILTER_RATE = 6
_BASELINE_RATE = 0.7
_WINDOW_RATE = 2.5
#: A regression counts once its input has this RMS, as the base's acceleration in g. A weak drive needs this action.
_MIN_INPUT_G = 0.1
_MAX_MIN_ACTION = 0.15
#: An outer joint hardly responds to the base, so it needs at least this fraction of the first joint's input.
_MIN_LINK_INPUT_FRACTION = 0.5
#: The mean square of the base's error, in units of that joint's input, that tells the drive from the encoder.
_MIN_ERROR_ENERGY = 2.0
#: The link feels a fraction of that error, 1 or 0. For a stale x, it has to be this far from 0.5.
_MIN_LOCATION_MARGIN = 0.25
#: The largest mean square that a regression leaves unexplained, as a fraction of its input's.
_MAX_MISFIT = 0.25
#: The measured response as a multiple of the expected one: at least this is normal, and at most its negative reversed.
_MIN_NORMAL_GAIN = 0.55
_MAX_DEAD_GAIN = 0.3
#: The base counts as reversed at this gain, without waiting for a good fit.
_MAX_OPPOSED_GAIN = -0.4
#: For an acceleration drive, also if the measured and the commanded speed have opposite signs and exceed this.
_MIN_OPPOSING_SPEED = 0.05  # m/s
#: The first link counts as vertical above this |cos θ|. Only then does it show a stalled drive.
_VERTICAL_COS = 0.85

#: A joint may rest under this acceleration of the base in g, plus this many times its dry friction.
_BASE_MARGIN_G = 0.002
_LINK_MARGIN_G = 0.15
_FRICTION_FACTOR = 1.5
#: A constant reading is stale once the joint should have moved this far, plus this many standard deviations.
_STALE_POSITION = 0.01  # m
_STALE_ANGLE = 0.05  # rad
_STALE_READING_STDS = 10
#: A noisy x counts as constant within this many standard deviations.
_NOISE_BOUND_STDS = 6
#: x is live while it should have moved less than this fraction of that distance.
_LIVE_FRACTION = 0.1
#: An acceleration drive follows its commands whatever the friction. So if x has at most this standard deviation, that
#: distance is shorter, and the drive has stalled if x changes again after a time that no delay explains.
_PRECISE_POSITION_STD = 3e-5  # m
_PRECISE_STALE_POSITION = 0.003  # m
_MIN_STALL_SECONDS = 0.04
#: After x has been stale for this long, this fraction of `_MIN_ERROR_ENERGY` suffices.
_LOCATION_TIMEOUT_SECONDS = 0.5
_LATE_ENERGY_FRACTION = 0.05
#: The test move starts below this speed.
_MAX_TEST_SPEED = 0.05  # m/s
_MAX_MODEL_SPEED = 100.0

#: A diagnosis must persist for this long. For a stall that only the link shows, it is this many times longer.
_CONFIRMATION_SECONDS = 0.03
_HIDDEN_STALL_FACTOR = 4


class MonitorState(NamedTuple):
    """Joint coordinates are `[x, q1…qn]`, and signals are as in `ResponseMonitor`.

    Attributes:
        model_speed: The base's speed by the model alone.
        first_stage: The signals after one stage of the low-pass filter. `second_stage` follows it.
        baseline: The part of the links' signals that the high-pass filter removes.
        products: The running means of the regressions.
        unseen_rates: Of each joint by the model, since its reading last changed. `unseen_travel` is their integral.
        rest_position: For a rig with `position_noise`, x when it last changed by more than that noise.
        stale_time: For how long x has been stale, in seconds.
        is_verified: 1 once all sensors have responded normally.
        suspect_time: For how long a diagnosis has persisted, in seconds.
        stall: For an acceleration drive, the stall detector's state.
    """

    model_speed: Array
    first_stage: Array
    second_stage: Array
    baseline: Array
    products: Array
    unseen_rates: Array
    unseen_travel: Array
    rest_position: Array | None
    stale_time: Array
    is_verified: Array
    suspect_time: Array
    stall: StallState | None


class Diagnosis(NamedTuple):
    """While x is stale the base has to brake, and then the test move tells the encoder from the drive."""

    fault: Array
    needs_stop: Array
    needs_test: Array


class ResponseMonitor:
    """Compares the acceleration that each sensor shows with the one that the model expects.

    Each joint's *residual*, the difference of those, is regressed on its *input*, the part that the drive causes. That
    gives its gain: 1 if all is sound, 0 for a dead part and -1 for a reversed one. If x is wrong, the first link tells
    why. It feels the base's *error* if that is a real motion, so the drive is at fault, and otherwise x's encoder is.

    Attributes:
        row_counts: The size of each field of the state.
    """

    def __init__(self, dynamics: PendulumDynamics) -> None:
        rig, base = dynamics.rig, dynamics.base
        self._dynamics = dynamics
        self._period = rig.period
        size = self._size = 1 + rig.links
        self._noise_bound = _NOISE_BOUND_STDS * compute_reading_stds(rig)[0]
        signal_count = 2 * size + 1
        self.row_counts = MonitorState(
            1,
            signal_count,
            signal_count,
            2 * rig.links,
            3 * size + 2,
            size,
            size,
            int(rig.position_noise > 0),
            1,
            1,
            1,
            StallDetector.row_counts if rig.drive == "acceleration" else None,
        )
        self._to_joints = to_joint_coordinates(np.eye(size))
        self._is_angle = np.r_[0.0, np.ones(rig.links)][:, None]
        frequency = dynamics.fundamental_frequency
        filter_gain, self._baseline_gain, window_gain = -np.expm1(
            -frequency * rig.period * np.array([_FILTER_RATE, _BASELINE_RATE, _WINDOW_RATE])
        )
        self._filter_decay, self._window_decay = 1 - filter_gain, 1 - window_gain
        self._noise_factor = 1 / (rig.links * frequency**2)
        self._action_per_speed = dynamics.action_per_speed

        hanging_gains = abs(self._to_joints @ dynamics.compute_action_gains(np.pi * self._is_angle))[:, 0]
        self._stall_detector = StallDetector(dynamics, hanging_gains[1] / hanging_gains[0])
        action_per_g = base.gravity / hanging_gains[0]
        friction = dynamics.base_dry_friction / dynamics.max_effort
        dead_band = get_standard_imperfections(rig).dead_band
        units = hanging_gains * min(_MIN_INPUT_G * action_per_g, _MAX_MIN_ACTION)
        units[1:] = np.maximum(units[1:], _MIN_LINK_INPUT_FRACTION * units[1])
        units[0] += hanging_gains[0] * (friction + dead_band) / 2
        # The scales include the gains of the filter and of the running means, which saves operations in each step.
        self._signal_scales = (
            filter_gain**2 * window_gain**0.5 / np.r_[units[0], units[0], units[1], units[1:], units[1:]][:, None]
        )

        hinge_friction = np.array(rig.hinge_dry_friction) / (dynamics.moments * hanging_gains[0])
        margins = np.r_[
            _BASE_MARGIN_G * action_per_g + _FRICTION_FACTOR * friction + dead_band,
            _LINK_MARGIN_G * action_per_g + _FRICTION_FACTOR * hinge_friction,
        ]
        self._rate_margins = (rig.period * hanging_gains * margins)[:, None]
        position_std = compute_reading_stds(rig)[0] * base.lever_arm
        self._is_precise = rig.drive == "acceleration" and position_std <= _PRECISE_POSITION_STD
        stale_position = _PRECISE_STALE_POSITION if self._is_precise else _STALE_POSITION
        travel = np.r_[stale_position / base.lever_arm, np.full(rig.links, _STALE_ANGLE)]
        self._max_unseen_travel = (travel + _STALE_READING_STDS * compute_reading_stds(rig))[:, None]
        self._max_test_speed = _MAX_TEST_SPEED / base.lever_arm
        # The speed of `SpeedTracker` leads the measured one by this, and they cross 0 half of it apart.
        lead = (rig.action_delay + rig.drive_lag + rig.period) * hanging_gains[0]
        noise = _STALE_READING_STDS * compute_reading_stds(rig)[0] / rig.period
        self._min_opposing_speed = lead / 2 + noise + _MIN_OPPOSING_SPEED / base.lever_arm

    def diagnose_parts(
        self,
        previous: MonitorState,
        last: Differences,
        latest: Differences,
        period: Array,
        estimate: Estimate,
        action: Array,
        speed: Array,
    ) -> tuple[MonitorState, Diagnosis]:
        """The next state and the diagnosis.

        `period` is the time from `last` to `latest`, `action` last took effect, and `speed` is that of `SpeedTracker`.
        """
        expected = self._to_joints @ (estimate.accelerations - estimate.disturbances)
        residuals = np.where(last.has_rates, (latest.rates - last.rates) * (1 / period) - expected, 0.0)
        gains = self._to_joints @ self._dynamics.compute_action_gains(estimate.positions)
        couplings = gains[1:] / gains[:1]
        # The links' signals must not depend on x, which may be wrong. So their model's friction has its own speed.
        correction = gains[:1] * (self._action_per_speed * (estimate.velocities[:1] - previous.model_speed))
        base_acceleration = expected[:1] + correction
        link_inputs = couplings * base_acceleration
        base_error = (residuals[:1] - correction) * couplings[:1]
        signals = [residuals[:1], gains[:1] * action, base_error, residuals[1:] - couplings * correction, link_inputs]

        squared_rates = (estimate.velocities[1:] ** 2).sum(0)[None]
        state = self._update_regressions(previous, np.concatenate(signals), squared_rates)
        # An angle's error looks like a torque, so a link should move only if its input says so too.
        link_accelerations = np.clip(expected[1:], np.minimum(link_inputs, 0.0), np.maximum(link_inputs, 0.0))
        accelerations = np.concatenate([expected[:1], link_accelerations])
        state = self._update_unseen_motion(state, last, latest, estimate, accelerations)
        state = state._replace(
            model_speed=np.clip(previous.model_speed + period * base_acceleration, -_MAX_MODEL_SPEED, _MAX_MODEL_SPEED),
        )
        state, diagnosis = self._apply_rules(state, latest.rates, np.cos(estimate.positions[1:2]), speed)
        if state.stall is None:
            return state, diagnosis
        stall, has_stalled = self._stall_detector.detect_stall(
            state.stall, period * (residuals[1:2] - base_error), couplings[:1] * latest.rates[:1], squared_rates
        )
        # A frozen angle also has a step in its rate, and so has a reversed part in its residual.
        has_stalled = has_stalled & (previous.is_verified > 0.5) & ((abs(latest.rates[1:]) > 0).min(0)[None] > 0.5)
        fault = np.where(has_stalled, float(Fault.DRIVE_UNRESPONSIVE), diagnosis.fault)
        return state._replace(stall=stall), diagnosis._replace(fault=fault)

    def _update_regressions(self, state: MonitorState, signals: Array, squared_rates: Array) -> MonitorState:
        """`signals` are the base's residual, input and error, the links' residuals, and their inputs."""
        first = self._filter_decay * state.first_stage + signals * self._signal_scales
        second = self._filter_decay * state.second_stage + first
        baseline = state.baseline + self._baseline_gain * (second[3:] - state.baseline)
        link_signals = second[3:] - baseline
        residuals = np.concatenate([second[:1], link_signals[: self._size - 1]])
        inputs = np.concatenate([second[1:2], link_signals[self._size - 1 :]])
        error = second[2:3]
        # The noise from jitter, and the errors of the model, grow with the links' speed.
        link_weight = 1 / (1 + squared_rates * self._noise_factor)
        weights = 1 - self._is_angle + self._is_angle * link_weight
        weighted_inputs, weighted_error = weights * inputs, link_weight * error
        products = [weighted_inputs * inputs, weighted_inputs * residuals, weights * residuals * residuals]
        products += [weighted_error * error, weighted_error * second[3:4]]
        means = self._window_decay * state.products + np.concatenate(products)
        return state._replace(first_stage=first, second_stage=second, baseline=baseline, products=means)

    def _update_unseen_motion(
        self, state: MonitorState, last: Differences, latest: Differences, estimate: Estimate, accelerations: Array
    ) -> MonitorState:
        """Integrate `accelerations` against the margins, for each joint whose reading has not changed."""
        unseen_rates = state.unseen_rates + self._period * accelerations
        unseen_rates = unseen_rates - np.clip(unseen_rates, -self._rate_margins, self._rate_margins)
        readings, rates = latest.readings, latest.rates
        # A slip is one large difference, and no speed.
        max_rates = np.minimum(abs(rates), abs(last.rates))
        seen_rates = np.clip(self._to_joints @ estimate.velocities, -max_rates, max_rates)
        has_moved = abs(rates) > 0
        if state.rest_position is not None:
            # A stalled base still has its noise, unlike a frozen encoder.
            has_base_moved = abs(readings[:1] - state.rest_position) > self._noise_bound
            has_moved = np.concatenate([has_base_moved * 1.0, has_moved[1:] * 1.0]) > 0.5
            state = state._replace(rest_position=np.where(has_base_moved, readings[:1], state.rest_position))
        return state._replace(
            unseen_rates=np.where(has_moved, seen_rates, unseen_rates),
            unseen_travel=np.where(has_moved, 0.0, state.unseen_travel + self._period * abs(unseen_rates)),
        )

    def _apply_rules(
        self, state: MonitorState, rates: Array, first_cos: Array, speed: Array
    ) -> tuple[MonitorState, Diagnosis]:
        size = self._size
        energy, correlation, residual_energy = (state.products[row : row + size] for row in range(0, 3 * size, size))
        slopes = correlation / np.maximum(energy, 1.0)
        gains = 1 + slopes
        fits = (energy > 1) & (residual_energy - slopes * correlation < _MAX_MISFIT * energy)
        is_normal = fits & (gains > _MIN_NORMAL_GAIN)
        is_reversed = fits & (gains < -_MIN_NORMAL_GAIN)
        is_dead = fits & (abs(gains) < _MAX_DEAD_GAIN)
        is_stale = state.unseen_travel > self._max_unseen_travel
        has_moved = abs(rates) > 0

        error_energy, error_correlation = state.products[-2:-1], state.products[-1:]
        is_late = state.stale_time > _LOCATION_TIMEOUT_SECONDS
        is_located = error_energy > np.where(is_late, _LATE_ENERGY_FRACTION * _MIN_ERROR_ENERGY, _MIN_ERROR_ENERGY)
        is_drive = is_located & (error_correlation > 0.5 * error_energy)
        is_encoder = is_located & ~is_drive
        # A stale x can wait for a clear result, unlike a base that runs away.
        is_clear = is_late | (abs(error_correlation - 0.5 * error_energy) > _MIN_LOCATION_MARGIN * error_energy)
        is_verified = state.is_verified > 0.5
        checks_wiring = ~is_verified & is_normal[:1]
        is_base_live = state.unseen_travel[:1] < _LIVE_FRACTION * self._max_unseen_travel[:1]
        is_opposed = (energy[:1] > 1) & (gains[:1] < _MAX_OPPOSED_GAIN) & has_moved[:1]
        # The commands determine the speed of an acceleration drive. One that coasts to rest keeps their sign.
        opposing_speed = np.minimum(abs(speed), np.where(speed > 0, -rates[:1], rates[:1]))
        if self._dynamics.rig.drive == "acceleration":
            is_opposed = is_opposed & (opposing_speed > 0)
        # The first rule that applies gives the fault.
        rules = [
            (Fault.DRIVE_UNRESPONSIVE, is_stale[:1] & is_clear & is_drive),
            (Fault.POSITION_FROZEN, is_stale[:1] & is_clear & is_encoder),
            (Fault.DIRECTION_STUCK, is_verified & is_opposed & is_drive),
            (Fault.MOTOR_REVERSED, is_opposed & is_drive),
            (Fault.POSITION_REVERSED, ~is_verified & is_opposed & is_encoder),
            (Fault.ANGLE_FROZEN, is_base_live & _reduce_any(is_stale[1:])),
            (Fault.ANGLE_ZERO_UPRIGHT, checks_wiring & is_reversed[1:2] & (first_cos > _VERTICAL_COS)),
            (Fault.ANGLE_REVERSED, checks_wiring & _reduce_any(is_reversed[1:])),
        ]
        fault: Array = 0.0
        for code, applies in reversed(rules):
            fault = np.where(applies, float(code), fault)

        confirmation_step: Array = self._period
        if self._dynamics.rig.drive == "acceleration":
            # That sign shows a stuck direction without any filter.
            is_stuck = is_verified & (opposing_speed > self._min_opposing_speed)
            fault = np.where(is_stuck, float(Fault.DIRECTION_STUCK), fault)
            confirmation_step = np.where(is_stuck, max(self._period, _CONFIRMATION_SECONDS / 2), confirmation_step)
            # x may be a step count, which goes on during a stall.
            is_coupled = abs(first_cos) > _VERTICAL_COS
            is_hidden_stall = is_normal[:1] & is_dead[1:2] & has_moved[1:2] & is_coupled
        else:
            # The links move a base without power, so x does not become stale.
            is_hidden_stall = is_verified & is_dead[:1] & is_drive
        stall_time = np.where(is_hidden_stall, self._period / _HIDDEN_STALL_FACTOR, -self._period / 2)
        suspect_time = np.maximum(state.suspect_time + np.where(fault > 0.5, confirmation_step, stall_time), 0.0)
        fault = np.where(fault > 0.5, fault, float(Fault.DRIVE_UNRESPONSIVE) * is_hidden_stall)
        fault = fault * (suspect_time > _CONFIRMATION_SECONDS)
        if self._is_precise:
            has_resumed = is_verified & ~is_stale[:1] & (state.stale_time > _MIN_STALL_SECONDS)
            fault = np.where(has_resumed, float(Fault.DRIVE_UNRESPONSIVE), fault)
        state = state._replace(
            stale_time=(state.stale_time + self._period) * is_stale[:1],
            is_verified=(is_verified | (is_normal.min(0)[None] > 0.5)) * 1.0,
            suspect_time=suspect_time,
        )
        return state, Diagnosis(
            fault, is_stale[:1], is_stale[:1] & ~(is_located & is_clear) & (abs(speed) < self._max_test_speed)
        )


def _reduce_any(mask: Array) -> Array:
    return mask.max(0)[None] > 0.5
