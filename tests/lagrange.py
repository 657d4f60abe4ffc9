"""A rig derived from the Lagrangian. It shares no code with the package. A state is one row `[x, θ…, v, ω…]`."""

from typing import NamedTuple

import numpy as np

LINK_RADIUS = 0.025  # m
HOLD_SECONDS = 5
GOAL_COS = np.cos(np.radians(10))
#: The components of a vector in the frame of a rotary arm.
RADIAL, TANGENTIAL, AXIAL = range(3)
#: The arm's angle at which its tip moves downhill on a positive slope.
SLOPE_DIRECTION = 0.6  # rad
#: The keys of an arm that enter the drive's and the friction's equations as those of a cart do.
CART_TO_ARM_KEYS = {
    "cart_mass": "arm_inertia",
    "motor_force": "motor_torque",
    "cart_friction": "arm_damping",
    "cart_dry_friction": "arm_dry_friction",
}
#: The largest amount of each imperfection for one, two and three links, in rad, in m or as a fraction.
STANDARD_AMOUNTS = {
    "zero": np.radians([3, 3, 1]),
    "eccentricity": np.radians([4, 1, 0.2]),
    "slope": np.radians([1, 0.5, 0.2]),
    "period": [0.02, 0.02, 0.005],
    "jitter": [0.2, 0.2, 0.1],
    "backlash": [1e-3, 3e-4, 0],
    "dead_band": [0.15, 0.1, 0.05],
}


def get_standard_amounts(rig):
    """Return the `imperfections` that a real `rig` has. They are empty for over three links, or without encoders."""
    link_count = len(rig.link_mass)
    if link_count > 3 or not rig.encoder_counts:
        return {}
    amounts = {name: float(column[link_count - 1]) for name, column in STANDARD_AMOUNTS.items()}
    return amounts if rig.drive == "voltage" else amounts | {"dead_band": 0.0}


def sample_errors(amounts, row_count, link_count, rng):
    """Return each row's value of each imperfection, uniform within `amounts`. That of "jitter" is still a bound."""
    fractions = {
        "zero": rng.uniform(-1, 1, (row_count, link_count)),
        "eccentricity": rng.uniform(-1, 1, (row_count, link_count)),
        "slope": rng.uniform(-1, 1, row_count),
        "period": rng.uniform(-1, 1, row_count),
        "jitter": np.ones(row_count),
        "backlash": rng.uniform(0, 1, row_count),
        "dead_band": rng.uniform(0, 1, row_count),
    }
    errors = {name: np.zeros_like(fraction) for name, fraction in fractions.items()}
    return errors | {name: amount * fractions[name] for name, amount in amounts.items()}


def solve_systems(matrices, right_sides):
    """Solve one linear system per index of the last axis, by Gauss-Jordan elimination without pivoting."""
    system = np.concatenate([matrices, right_sides], 1)
    for i in range(len(system)):
        pivot_row = system[i, 1:] / system[i, 0]
        system = system[:, 1:] - system[:, :1] * pivot_row
        system[i] = pivot_row
    return system


def compute_capsule_inertia(mass, length):
    """Return the transverse inertia of a capsule, as a sum over thin discs along its axis."""
    edges = np.linspace(-length / 2 - LINK_RADIUS, length / 2 + LINK_RADIUS, 200_001)
    z = (edges[1:] + edges[:-1]) / 2
    radius_squared = LINK_RADIUS**2 - np.maximum(np.abs(z) - length / 2, 0) ** 2
    return mass * np.average(z**2 + radius_squared / 4, weights=radius_squared)


class Chain:
    """The dynamics for a rig's keys. Each link is a rigid body, and each tip mass a separate particle.

    x and θ are relative to the rail. An argument named `columns` holds one state per column, which is faster than rows.
    """

    #: The metres that the first hinge moves per unit of x.
    hinge_radius = 1

    def __init__(self, cart_mass, link_mass, link_length, **keys):
        self.n = n = len(link_mass)
        self.keys = keys = {name: value for name, value in keys.items() if value is not None}
        self.cart_mass = cart_mass or 1.0
        self.gravity = keys.get("gravity", 9.81)
        self.drive = keys.get("drive", "force")
        lengths = np.array(link_length)
        link_inertia = keys.get("link_inertia")
        if link_inertia is None:
            link_inertia = [compute_capsule_inertia(*link) for link in zip(link_mass, lengths, strict=True)]
        self.body_inertia = np.diag([self.cart_mass, *link_inertia])
        self.drag = np.broadcast_to(keys.get("link_drag", 0), n)
        self.mass = np.r_[link_mass, np.broadcast_to(keys.get("tip_mass", 0), n)]
        # lever_arms[i, j] is the length of link j between the cart and mass i.
        com_arms = np.tri(n, k=-1) * lengths + np.diag(keys.get("link_com", lengths / 2))
        self.lever_arms = np.vstack([com_arms, np.tri(n) * lengths])
        # Maps [v, ω…] to the velocities of the slide and the hinges.
        self.to_joints = np.eye(n + 1) - np.diag([0, *[1] * (n - 1)], -1)
        self.damping = np.r_[keys.get("cart_friction", 0), np.broadcast_to(keys.get("hinge_damping", 0), n)]
        hinge_dry_friction = np.broadcast_to(keys.get("hinge_dry_friction", 0), n)
        self.dry_friction = np.r_[keys.get("cart_dry_friction", 0), hinge_dry_friction]

        # With the slide as a link of length 1 at an angle of 0, the Jacobians are `arms` times cos and times -sin.
        # So the mass matrix is `_coupling` times the cosines of the angles' differences, plus `body_inertia`.
        arms = np.hstack([np.ones((2 * n, 1)), self.lever_arms])
        self._coupling = arms.T * self.mass @ arms
        self._moments = (self.mass @ arms + np.r_[self.cart_mass, [0] * n])[:, None]
        self._is_link = np.r_[0.0, [1] * n][:, None]
        self._damping_matrix = self.to_joints.T * self.damping @ self.to_joints
        self._has_damping = self.damping.any()
        self._has_drag = self.drag.any()
        self._level_loads = self.compute_loads(0)

    @classmethod
    def of(cls, rig):
        return (ArmChain if rig.base == "rotary" else cls)(**vars(rig))

    @property
    def end_stop(self):
        return self.keys.get("rail_length", np.inf) / 2

    def compute_tilts(self, states, slopes):
        """Return the angle from the true vertical at which each row's θ is 0."""
        return slopes

    def _compute_jacobians(self, cos, sin):
        """Return the Jacobians of the masses' horizontal and vertical positions with respect to [x, θ…]."""
        horizontal, vertical = np.zeros((2, *cos.shape[:-1], 2 * self.n, 1 + self.n))
        horizontal[..., 0] = 1
        horizontal[..., 1:] = self.lever_arms * cos[..., None, :]
        vertical[..., 1:] = self.lever_arms * -sin[..., None, :]
        return horizontal, vertical

    def _compute_mass_matrix(self, horizontal, vertical):
        return self.body_inertia + (horizontal.mT * self.mass @ horizontal + vertical.mT * self.mass @ vertical)

    def compute_energy(self, state):
        positions, velocities = np.split(state, 2)
        jacobians = self._compute_jacobians(np.cos(positions[1:]), np.sin(positions[1:]))
        kinetic = velocities @ self._compute_mass_matrix(*jacobians) @ velocities / 2
        return kinetic + self.gravity * self.mass @ self.lever_arms @ np.cos(positions[1:])

    def compute_loads(self, slope, force_bias=0):
        """Return the moments of gravity along the rail and normal to it. A positive `slope` pulls towards +x."""
        along_rail = self.gravity * np.sin(slope) * self._moments + force_bias * (1 - self._is_link)
        return along_rail, self.gravity * np.cos(slope) * self._moments

    def _build_matrix(self, columns):
        """Return the mass matrix, and the angles' cosines and sines. An acceleration drive's first row selects ẍ."""
        angles = columns[: self.n + 1] * self._is_link
        cos, sin = np.cos(angles), np.sin(angles)
        matrix = self._coupling[..., None] * (cos[:, None] * cos + sin[:, None] * sin) + self.body_inertia[..., None]
        if self.drive == "acceleration":
            matrix[0] = 1 - self._is_link
        return matrix, cos, sin

    def _build_conservative_terms(self, columns, loads):
        """Return the matrix of `_build_matrix`, and the forces from velocity products and `loads`."""
        matrix, cos, sin = self._build_matrix(columns)
        velocities = columns[self.n + 1 :]
        squared_rates = velocities * velocities * self._is_link
        forces = cos * (self._coupling @ (sin * squared_rates) + loads[0])
        forces -= sin * (self._coupling @ (cos * squared_rates) - loads[1])
        return matrix, forces

    def _build_equations(self, columns, command, loads):
        """Return the mass matrix, and all forces but dry friction. An acceleration drive's first row is `command`."""
        keys = self.keys
        matrix, forces = self._build_conservative_terms(columns, loads)
        velocities = columns[self.n + 1 :]
        if self._has_damping:
            forces -= self._damping_matrix @ velocities
        if self._has_drag:
            forces[1:] -= self.drag[:, None] * velocities[1:] * np.abs(velocities[1:])
        if self.drive == "acceleration":
            forces[0] = command
        elif self.drive == "voltage":
            back_emf_fraction = velocities[0] / keys["max_speed"]
            forces[0] += keys["motor_force"] * (command / keys["max_voltage"] - back_emf_fraction)
        else:
            forces[0] += command
        return matrix, forces

    def _compute_derivatives(self, columns, command, loads, friction=0):
        """Return the time derivative of `columns`."""
        matrix, forces = self._build_equations(columns, command, loads)
        return np.concatenate([columns[self.n + 1 :], solve_systems(matrix, (forces + friction)[:, None])[:, 0]])

    def compute_derivative(self, state, command):
        return self._compute_derivatives(np.atleast_2d(state).T, command, self._level_loads).T.reshape(np.shape(state))

    def compute_impulse_response(self, columns):
        """Return the change in `[v, ω…]` from a unit impulse on the cart, or a unit step in a prescribed v."""
        matrix = self._build_matrix(columns)[0]
        impulse = np.zeros_like(matrix[0])
        impulse[0] = 1
        return solve_systems(matrix, impulse[:, None])[:, 0]

    def _compute_dry_friction(self, columns, command, dt, loads, bounds):
        """Return the forces that stop each joint within `dt`, up to `bounds`, and the resulting derivative.

        The method is projected Gauss-Seidel.
        """
        matrix, forces = self._build_equations(columns, command, loads)
        joints = np.flatnonzero(bounds.any(axis=1))
        force_map = self.to_joints[joints].T.copy()
        if self.drive == "acceleration":
            force_map[0] = 0
        right_sides = np.empty((self.n + 1, 1 + len(joints), columns.shape[1]))
        right_sides[:, 0] = forces
        right_sides[:, 1:] = force_map[..., None]
        solutions = solve_systems(matrix, right_sides)
        accelerations, responses = solutions[:, 0], solutions[:, 1:]
        velocities = columns[self.n + 1 :]
        # The joint velocities after a step without dry friction, divided by dt.
        unconstrained = self.to_joints[joints] @ (velocities / dt + accelerations)
        mobility = np.einsum("ij,jkr->ikr", self.to_joints[joints], responses)
        friction = np.zeros_like(unconstrained)
        for _ in range(1 if len(joints) == 1 else 4):
            for i, joint in enumerate(joints):
                change = (unconstrained[i] + (mobility[i] * friction).sum(0)) / mobility[i, i]
                friction[i] = np.minimum(np.maximum(friction[i] - change, -bounds[joint]), bounds[joint])
        return force_map @ friction, np.concatenate([velocities, accelerations + (responses * friction).sum(1)])

    def limit_command(self, speed, command, dt):
        """Return `command`, clipped so that it does not take the cart from `speed` beyond `max_speed` within `dt`."""
        if self.drive == "voltage" or "max_speed" not in self.keys:
            return command
        max_speed = self.keys["max_speed"]
        gain = (1 if self.drive == "acceleration" else self.cart_mass) / dt
        low, high = np.minimum(-gain * (max_speed + speed), 0), np.maximum(gain * (max_speed - speed), 0)
        return np.minimum(np.maximum(command, low), high)

    def integrate_step(self, columns, command, dt, loads, dry_friction):
        """Return `columns` after one RK4 step. `dry_friction` has one row per joint. All may differ between columns."""
        command = self.limit_command(columns[self.n + 1], command, dt)
        if dry_friction.any():
            friction, k1 = self._compute_dry_friction(columns, command, dt, loads, dry_friction)
        else:
            friction, k1 = 0, self._compute_derivatives(columns, command, loads)
        k2 = self._compute_derivatives(columns + dt / 2 * k1, command, loads, friction)
        k3 = self._compute_derivatives(columns + dt / 2 * k2, command, loads, friction)
        k4 = self._compute_derivatives(columns + dt * k3, command, loads, friction)
        return columns + dt / 6 * (k1 + 2 * (k2 + k3) + k4)

    def advance(self, state, command, seconds, dt=0.001):
        """Return `state` after `seconds` under `command`, in RK4 steps of `dt`."""
        columns = np.atleast_2d(state).T.copy()
        for _ in range(round(seconds / dt)):
            columns = self.integrate_step(columns, command, dt, self._level_loads, self.dry_friction[:, None])
        return columns.T.reshape(np.shape(state))


class ArmChain(Chain):
    """The same on a rotary arm, whose angle is x, by d'Alembert's principle in Cartesian coordinates.

    Each mass is at a fixed linear combination of 1 + n unit vectors: the arm's direction, and each link's. A thin link
    with direction d has the rotational energy I |ḋ|² / 2. A positive slope tilts the axis towards `SLOPE_DIRECTION`.
    """

    def __init__(self, link_mass, link_length, arm_length, **keys):
        self.hinge_radius = arm_length
        self._spring = keys.get("arm_spring") or 0
        self._range = keys.get("arm_range") or np.inf
        keys |= {cart_key: keys.get(arm_key) for cart_key, arm_key in CART_TO_ARM_KEYS.items()}
        super().__init__(link_mass=link_mass, link_length=link_length, **keys)
        coefficients = np.hstack([np.full((2 * self.n, 1), arm_length), self.lever_arms])
        self._vector_inertia = coefficients.T * self.mass @ coefficients + self.body_inertia
        self._vector_moments = self.mass @ coefficients

    @property
    def end_stop(self):
        return self._range / 2

    def compute_tilts(self, states, slopes):
        return slopes * np.cos(states[:, 0] - SLOPE_DIRECTION)

    def compute_loads(self, slope, force_bias=0):
        """Return the components of gravity normal to the motor's axis and along it, and the arm's constant torque."""
        return self.gravity * np.sin(slope), -self.gravity * np.cos(slope), force_bias

    def _compute_vectors(self, columns):
        """Return the unit vectors, shaped (3, 1 + n, rows), and their derivatives by x and by their own link's θ."""
        cos, sin = np.cos(columns[1 : self.n + 1]), np.sin(columns[1 : self.n + 1])
        vectors, by_angle = np.zeros((2, 3, self.n + 1, columns.shape[1]))
        vectors[RADIAL, 0] = 1
        vectors[TANGENTIAL, 1:], vectors[AXIAL, 1:] = sin, cos
        by_angle[TANGENTIAL, 1:], by_angle[AXIAL, 1:] = cos, -sin
        return vectors, turn_about_axis(vectors), by_angle

    def _build_matrix(self, columns):
        vectors, by_arm, by_angle = self._compute_vectors(columns)
        matrix = self._vector_inertia[..., None] * np.einsum("air,ajr->ijr", by_angle, by_angle)
        matrix[0] = matrix[:, 0] = project_on_coordinates(self._vector_inertia @ by_arm, by_arm, by_angle)
        if self.drive == "acceleration":
            matrix[0] = 1 - self._is_link
        return matrix, vectors, by_arm, by_angle

    def _build_conservative_terms(self, columns, loads):
        matrix, vectors, by_arm, by_angle = self._build_matrix(columns)
        arm_rate, link_rates = columns[self.n + 1], columns[self.n + 1 :] * self._is_link
        # Each vector's second time derivative while the coordinates' accelerations are 0.
        drift = arm_rate * turn_about_axis(arm_rate * by_arm + 2 * link_rates * by_angle) - link_rates**2 * vectors
        gravity = np.empty((3, 1, len(arm_rate)))
        gravity[RADIAL] = loads[0] * np.sin(columns[0] - SLOPE_DIRECTION)
        gravity[TANGENTIAL] = loads[0] * np.cos(columns[0] - SLOPE_DIRECTION)
        gravity[AXIAL] = loads[1]
        vector_forces = self._vector_moments[:, None] * gravity - self._vector_inertia @ drift
        forces = project_on_coordinates(vector_forces, by_arm, by_angle)
        forces[0] += loads[2] - self._spring * columns[0]
        return matrix, forces

    def compute_energy(self, state):
        vectors, by_arm, by_angle = self._compute_vectors(state[:, None])
        rates = state[self.n + 1] * by_arm + state[self.n + 1 :, None] * by_angle
        kinetic = np.sum(rates * (self._vector_inertia @ rates)) / 2
        return kinetic + self.gravity * self._vector_moments @ vectors[AXIAL, :, 0] + self._spring * state[0] ** 2 / 2


def turn_about_axis(vectors):
    """Return the cross product of the motor's axis with `vectors`, whose components lie along the first axis."""
    products = np.zeros(vectors.shape)
    products[RADIAL], products[TANGENTIAL] = -vectors[TANGENTIAL], vectors[RADIAL]
    return products


def project_on_coordinates(vector_forces, by_arm, by_angle):
    """Return the virtual work of a force on each unit vector, per unit of each of `[x, θ…]`."""
    forces = np.einsum("air,air->ir", vector_forces, by_angle)
    forces[0] = np.einsum("air,air->r", vector_forces, by_arm)
    return forces


class Bench:
    """A `Chain` with its drive, its encoders, the rig's calibration keys and the imperfections of real hardware.

    Backlash is a play operator: the cart rests while the motor crosses the gap, and then takes the motor's speed at
    once. The motor starts in the middle of the gap, and `cart_mass` moves with it.

    Args:
        rig: Its calibration keys describe the hardware, so `readings` and `step` use raw signals.
        states: One row per rig. x and v are the motor's.
        seed: For the noise and the imperfections.
        imperfections: The largest amounts, with keys of `STANDARD_AMOUNTS`. Each row samples its own errors.
        exact_errors: Values that replace the sampled ones, with the same keys. Each is broadcast to one value per row,
            or for "zero" and "eccentricity" to one per row and link.

    Attributes:
        errors: Each row's value of each imperfection.
        times: Each row's true time.
        periods: Each row's true duration of the last step.
        position_step: One count of x, or None without an encoder.
        cart_offsets: The cart's position minus the motor's.
    """

    def __init__(self, rig, states, seed=0, imperfections=None, exact_errors=None):
        self.rig = rig
        self.chain = Chain.of(rig)
        self.states = np.array(states, float)
        self.rng = np.random.default_rng(seed)
        self.substeps = int(np.ceil(500 / rig.control_rate - 1e-9))
        limit_keys = {"force": "motor_force", "acceleration": "max_acceleration", "voltage": "max_voltage"}
        self.limit = self.chain.keys[limit_keys[rig.drive]]
        self.position_step = 2 * np.pi / rig.arm_encoder_counts if rig.arm_encoder_counts else rig.position_resolution
        row_count = len(self.states)
        self._error_rng = np.random.default_rng([seed, 1])
        self.errors = errors = sample_errors(imperfections or {}, row_count, self.chain.n, self._error_rng)
        for name, value in (exact_errors or {}).items():
            errors[name][...] = value

        self._loads = self.chain.compute_loads(errors["slope"], rig.force_bias or 0)
        self._dry_friction = self.chain.dry_friction[:, None]
        self._dead_band = (rig.dead_band or 0) + errors["dead_band"] * self.limit if rig.drive == "voltage" else 0
        self._eccentricities = errors["eccentricity"] + rig.angle_eccentricity
        self._raw_zeros = np.r_[rig.position_zero, rig.angle_zero]
        self._raw_scales = np.r_[rig.position_scale, rig.angle_scale]
        self._half_backlash = (rig.backlash + errors["backlash"]) / 2 / self.chain.hinge_radius
        self._has_backlash = self._half_backlash.any()
        self.times, self.cart_offsets, self._offset_rates = np.zeros((3, row_count))
        self._previous_speeds = self.states[:, self.chain.n + 1].copy()
        self.periods = self._mean_periods = (1 + errors["period"]) / rig.control_rate
        # The commands that can still be within the delay, newest first, and the age of each but the oldest.
        history_length = int(np.ceil(rig.action_delay / (self._mean_periods * (1 - errors["jitter"])).min()))
        self._commands = np.zeros((history_length + 1, row_count))
        self._command_ages = np.zeros((history_length, row_count))
        self._filtered_command = 0.0

    def readings(self):
        """Return the raw `[x, q1…qn]` for each rig."""
        return self._raw_zeros + self._read_encoders() / self._raw_scales

    def _read_encoders(self):
        """Return `[x, q1…qn]` in m and rad, with noise, the encoders' errors and quantization."""
        rig = self.rig
        n = self.chain.n
        values = self.states[:, : n + 1]
        if rig.position_noise or rig.angle_noise:
            values = values + self.rng.normal(size=values.shape) * [rig.position_noise, *[rig.angle_noise] * n]
        values = values @ self.chain.to_joints.T
        x, hinges = values[:, :1], values[:, 1:]
        hinges[:, 0] -= np.pi
        hinges += self.errors["zero"] + self._eccentricities * (1 - np.cos(hinges)) / 2
        if rig.encoder_counts:
            hinges = np.round(hinges * rig.encoder_counts / (2 * np.pi)) * 2 * np.pi / rig.encoder_counts
        if self.position_step:
            x = np.round(x / self.position_step) * self.position_step
        return np.concatenate([x, hinges], 1)

    def sample_periods(self):
        """Return each row's true duration of one control period."""
        if not self.errors["jitter"].any():
            return self._mean_periods
        return self._mean_periods * (1 + self.errors["jitter"] * self._error_rng.uniform(-1, 1, len(self.times)))

    def step(self, commands, periods=None):
        """Advance by one control period, with one raw command per rig. `periods` are from `sample_periods`."""
        self.periods = self.sample_periods() if periods is None else periods
        commands = np.minimum(np.maximum(self.rig.motor_sign * np.asarray(commands), -self.limit), self.limit)
        self._commands[1:] = self._commands[:-1]
        self._commands[0] = commands - np.minimum(np.maximum(commands, -self._dead_band), self._dead_band)
        self._command_ages[1:] = self._command_ages[:-1]
        self._command_ages[:1] = 0
        columns = np.ascontiguousarray(self.states.T)
        dt = self.periods / self.substeps
        for _ in range(self.substeps):
            columns = self._run_substep(columns, self._advance_drive(dt), dt)
            self.times = self.times + dt
        self.states = columns.T

    def _advance_drive(self, dt):
        """Return the mean of the delayed and lagged command over the next `dt`. The delay is in true seconds."""
        self._command_ages += dt
        active_fractions = np.minimum(np.maximum((self._command_ages - self.rig.action_delay) / dt, 0), 1)
        target = self._commands[-1] + (active_fractions * (self._commands[:-1] - self._commands[1:])).sum(0)
        if not (lag := self.rig.drive_lag):
            return target
        previous = self._filtered_command
        self._filtered_command = target + (previous - target) * np.exp(-dt / lag)
        return target + (previous - self._filtered_command) * lag / dt

    def _run_substep(self, columns, command, dt):
        if self._has_backlash:
            columns = self._apply_backlash(columns, dt)
        return self.chain.integrate_step(columns, command, dt, self._loads, self._dry_friction)

    def _apply_backlash(self, columns, dt):
        """Update `cart_offsets` for the next `dt`. Return `columns` after the impulse from the change in their rate."""
        size = self.chain.n + 1
        speeds = columns[size]
        motor_travel = (1.5 * speeds - 0.5 * self._previous_speeds) * dt
        offsets = np.minimum(np.maximum(self.cart_offsets - motor_travel, -self._half_backlash), self._half_backlash)
        rates = (offsets - self.cart_offsets) / dt
        rate_changes = rates - self._offset_rates
        # The generalized momenta are conserved: M Δ[v + rate, ω…] = [cart_mass Δrate, 0…].
        mass = 1 if self.rig.drive == "acceleration" else self.chain.cart_mass
        changes = mass * rate_changes * self.chain.compute_impulse_response(columns)
        changes[0] -= rate_changes
        self.cart_offsets, self._offset_rates, self._previous_speeds = offsets, rates, speeds + changes[0]
        return np.concatenate([columns[:size], columns[size:] + changes])


class Progress(NamedTuple):
    """A closed loop after one step. `time` is nominal, and the arrays have one value per episode."""

    time: float
    settling_times: np.ndarray
    has_left_rail: np.ndarray
    faults: np.ndarray


class TrialCounts(NamedTuple):
    swingup_count: int
    recovery_count: int
    off_rail_count: int
    fault_count: int


def create_step_function(controller, goals, row_count):
    """Return a function from readings to commands and faults, which keeps the controller's memory.

    `controller` is a session of `controller.onnx`, or a callable with `inputs` that takes one rig per column.
    """
    is_session = hasattr(controller, "get_inputs")
    widths = {item.name: item.shape[1] for item in controller.get_inputs()} if is_session else controller.inputs
    dtype = np.float32 if is_session else float
    inputs = {"readings": None, "memory": np.zeros((row_count, widths["memory"]), dtype)}
    if "goal" in widths:
        inputs["goal"] = np.full((row_count, widths["goal"]), goals, dtype)

    def compute_commands(readings):
        inputs["readings"] = np.ascontiguousarray(readings, dtype)
        if is_session:
            outputs = controller.run(["command", "fault", "next_memory"], inputs)
        else:
            outputs = [output.T for output in controller(*(value.T for value in inputs.values()))]
        commands, faults, inputs["memory"] = outputs
        return commands[:, 0].astype(float), faults[:, 0].astype(int)

    return compute_commands


def run_closed_loop(controller, bench, goals, seconds):
    """Yield the `Progress` of `controller` on `bench`. A settling time is an episode's last time off its goal."""
    rig = bench.rig
    row_count = len(bench.states)
    compute_commands = create_step_function(controller, goals, row_count)
    settling_times = np.zeros(row_count)
    has_left_rail = np.zeros(row_count, bool)
    for step in range(1, round(seconds * rig.control_rate) + 1):
        time = step / rig.control_rate
        commands, faults = compute_commands(bench.readings())
        bench.step(commands)
        tilts = bench.chain.compute_tilts(bench.states, bench.errors["slope"])
        angles_from_vertical = bench.states[:, 1 : bench.chain.n + 1] + tilts[:, None]
        is_at_goal = (np.cos(angles_from_vertical) * goals >= GOAL_COS).all(axis=1)
        settling_times[~is_at_goal] = time
        # The negation also counts NaN.
        has_left_rail |= ~(np.abs(bench.states[:, 0] + bench.cart_offsets) < bench.chain.end_stop)
        yield Progress(time, settling_times, has_left_rail, faults)


def run_controller(session, rig, starts, goals, seconds, imperfections=None):
    """Run `controller.onnx`. Yield the time, each episode's last time off its goal, and which have left the rail."""
    for progress in run_closed_loop(session, Bench(rig, starts, 0, imperfections), goals, seconds):
        yield progress[:3]


def sample_trial_states(rig, swings, recoveries, rng):
    """Return `swings` states that hang nearly at rest, and then `recoveries` states that are far from it."""
    n = len(rig.link_mass)
    travel = rig.rail_length or rig.arm_range or 2 * np.pi
    states = rng.uniform(-1, 1, (swings + recoveries, 2 * n + 2)) * [travel / 4, *[np.pi] * n, 0, *[3] * n]
    states[:swings, 1 : n + 1] = np.radians(180 + rng.uniform(-5, 5, (swings, 1)) + rng.uniform(-1, 1, (swings, n)))
    states[:swings, n + 2 :] = rng.normal(0, 0.01, (swings, n))
    return states


def count_trial_outcomes(
    controller, rig, seed=0, swings=50, recoveries=100, seconds=(20, 30), imperfections=None, exact_errors=None
):
    """Run the trial, and return its `TrialCounts`. The last two arguments are those of `Bench`."""
    swingup_seconds, recovery_seconds = seconds
    states = sample_trial_states(rig, swings, recoveries, np.random.default_rng([seed, 77]))
    # Stored results without imperfections have the sensor noise of seed 0.
    bench = Bench(rig, states, seed if imperfections else 0, imperfections, exact_errors)
    for progress in run_closed_loop(controller, bench, 1, recovery_seconds):
        is_successful = (progress.settling_times <= progress.time - HOLD_SECONDS) & ~progress.has_left_rail
        if progress.time <= swingup_seconds + 1e-9:
            has_swung_up = is_successful[:swings]
    masks = has_swung_up, is_successful[swings:], progress.has_left_rail, progress.faults != 0
    return TrialCounts(*(int(mask.sum()) for mask in masks))


def trial(session, rig, seed=0, swings=50, recoveries=100, seconds=(20, 30), imperfections=None):
    """Return the numbers of successful swing-ups, of successful recoveries, and of episodes that left the rail."""
    return count_trial_outcomes(session, rig, seed, swings, recoveries, seconds, imperfections)[:3]
