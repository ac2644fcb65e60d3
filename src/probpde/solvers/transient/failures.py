"""What a failed time integration shows, and its repetition on finer levels.

An unresolved front undershoots, and a reaction can amplify that until the integration fails where the solution is
bounded. So a failure is a property of the equations only if finer levels fail at the same time.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from probpde.errors import SolveError
from probpde.model.system import PdeSystem
from probpde.numerics.arrays import Floats
from probpde.solvers.protocols import AbstractSolver
from probpde.solvers.transient.abstract_dae import AbstractDae, zero_non_finite
from probpde.solvers.transient.trajectory import SteppedTrajectory

MAX_STATE = 1e100
"""A linear problem whose state exceeds this is unstable."""
RETRY_GROWTH = 3
"""A failed integration is repeated on at least this many times the points."""
_MAX_RETRY_COUNT = 3
_MAX_RETRY_POINT_COUNT = 6000
# Two levels fail at the same time if they agree to the first fraction of the time since the last jump, and three if
# they agree to the second. The time at which an undershoot blows up depends only on the logarithm of its size.
_TIME_TOLERANCES = (2e-3, 2e-2)
# A variable is unbounded if it grew by this factor in the last hundredth of that time.
_MIN_FINAL_GROWTH = 3.0
_FINAL_FRACTION = 0.01


@dataclass(frozen=True)
class Symptom:
    """The state in which an integration stopped.

    Attributes:
        time: When it stopped.
        duration: How long that is after the start or the last jump.
        variable: The name of the field or scalar that was changing fastest, or "" if that is unknown.
        location: Where it was, as in "x = 0.3", or "" for a scalar.
        value: Its value there.
        is_unbounded: Whether it was growing without bound.
    """

    time: float
    duration: float
    variable: str = ""
    location: str = ""
    value: float = np.nan
    is_unbounded: bool = False

    @classmethod
    def from_trajectory(cls, dae: AbstractDae, trajectory: SteppedTrajectory, restart_time: float) -> Symptom:
        def sample_variables(indices: list[int]) -> list[Floats]:
            states = zero_non_finite(trajectory.states[indices])
            return [dae.sample_variable(states, index, 1) for index in range(len(dae.pde_system.variables))]

        return cls.from_samples(dae.pde_system, trajectory.times, restart_time, dae.sample_points, sample_variables)

    @classmethod
    def from_samples(
        cls,
        pde_system: PdeSystem,
        times: Floats,
        restart_time: float,
        points: Floats,
        sample_variables: Callable[[list[int]], Sequence[Floats]],
    ) -> Symptom:
        """`sample_variables` takes indices of `times`, and returns each variable with shape (indices, `points`)."""
        time = float(times[-1])
        earlier_index = max(int(np.searchsorted(times, time - _FINAL_FRACTION * (time - restart_time))) - 1, 0)
        histories = sample_variables([earlier_index, -1])
        changes = [np.abs(last - first) / (np.abs(first).max() + 1e-300) for first, last in histories]
        # The last fields are the rates of a wave's fields, and have no name of the user's.
        for index in range(pde_system.declared_field_count, len(pde_system.fields)):
            changes[index] *= 0
        variable = int(np.argmax([change.max() for change in changes]))
        point = int(changes[variable].argmax())
        is_field = variable < len(pde_system.fields)
        coordinates = np.array([float(f"{coordinate:.5g}") for coordinate in points[point]])
        return cls(
            time,
            time - restart_time,
            pde_system.variables[variable],
            pde_system.domain.format_point(coordinates) if is_field else "",
            float(histories[variable][1, point]),
            is_unbounded=bool(changes[variable][point] > _MIN_FINAL_GROWTH),
        )

    def describe_state(self) -> str:
        """Return a clause that follows the time, or nothing."""
        location = f" near {self.location}" if self.location else ""
        return f", when {self.variable} is {self.value:.3g}{location}" if self.variable else ""


class IntegrationError(SolveError):
    """The integrator stopped early on one level.

    Attributes:
        trajectory: The steps up to there.
        symptom: The state there, or None if a finer level would not help, as when there are too many steps.
    """

    def __init__(
        self, message: str, trajectory: SteppedTrajectory | None = None, symptom: Symptom | None = None
    ) -> None:
        super().__init__(message)
        self.trajectory = trajectory
        self.symptom = symptom


def create_integration_error(
    dae: AbstractDae, trajectory: SteppedTrajectory | None, restart_time: float, max_step_count: int | None = None
) -> IntegrationError:
    """Return the error for steps that became too short, or else for more than `max_step_count` of them."""
    symptom = Symptom.from_trajectory(dae, trajectory, restart_time) if trajectory else Symptom(restart_time, 0.0)
    return create_symptom_error(symptom, max_step_count, trajectory)


def create_symptom_error(
    symptom: Symptom, max_step_count: int | None, trajectory: SteppedTrajectory | None = None
) -> IntegrationError:
    """See `create_integration_error`."""
    message = f"the time integration stopped at t = {symptom.time:.6g}{symptom.describe_state()}"
    if max_step_count is None:
        return IntegrationError(message, trajectory, symptom)
    return IntegrationError(
        f"{message}, since it needs more than {max_step_count:,} time steps; shorten the range of t, or smooth any "
        "term that switches with the solution",
        trajectory,
    )


def create_growth_error(start: float, time: float) -> IntegrationError:
    """Return the error for a linear problem whose state has exceeded `MAX_STATE` by `time`."""
    symptom = Symptom(time, time - start, is_unbounded=True)
    return IntegrationError(f"the computed solution exceeds {MAX_STATE:.0e} by t = {time:.6g}", None, symptom)


def refine_until_integrable[Solver: AbstractSolver](
    solver: Solver, integrate: Callable[[Solver], object], refine: Callable[[Solver], Solver]
) -> Solver:
    """Return `solver`, or else the first of its refinements on which `integrate` raises no `IntegrationError`.

    Raises:
        SolveError: If all fail. It says that the solution blows up only if they agree on when.
    """
    symptoms: list[Symptom] = []
    while True:
        try:
            integrate(solver)
        except IntegrationError as error:
            if error.symptom is None:
                raise
            symptoms.append(error.symptom)
        else:
            return solver
        point_count = len(solver.points)
        if _have_same_time(symptoms):
            raise SolveError(_describe_confirmed_failure(symptoms[-1]))
        if len(symptoms) > _MAX_RETRY_COUNT or RETRY_GROWTH * point_count > _MAX_RETRY_POINT_COUNT:
            raise SolveError(_describe_unresolved_failure(symptoms, point_count))
        solver = refine(solver)


def _have_same_time(symptoms: Sequence[Symptom]) -> bool:
    for count, tolerance in enumerate(_TIME_TOLERANCES, start=2):
        times = [symptom.time for symptom in symptoms[-count:]]
        if len(times) == count and np.ptp(times) <= tolerance * symptoms[-1].duration:
            return True
    return False


def _describe_confirmed_failure(symptom: Symptom) -> str:
    event = f"at t = {symptom.time:.5g}{symptom.describe_state()}, and finer points agree on that time"
    if symptom.is_unbounded and not symptom.variable:
        return (
            f"the solution grows without bound: it exceeds {MAX_STATE:.0e} by t = {symptom.time:.5g}, also on finer "
            "points; check the signs of the terms"
        )
    if symptom.is_unbounded:
        return f"the solution blows up {event}; end the range of t before it, or check the signs of the terms"
    return (
        f"the time integration stops {event}; check that each formula is defined at that state, and that no "
        "diffusion coefficient or factor of a time derivative reaches zero"
    )


def _describe_unresolved_failure(symptoms: Sequence[Symptom], point_count: int) -> str:
    first, last = symptoms[0], symptoms[-1]
    message = f"with {point_count:,} points the time integration stops at t = {last.time:.5g}{last.describe_state()}"
    if len(symptoms) > 1:
        message += f", and with fewer at t = {first.time:.5g}"
    if len(symptoms) > 1 and last.duration < first.duration:
        return f"{message}; finer points fail sooner, so check that each diffusion term has the right sign"
    return f"{message}; a front or layer there may be too thin, so shorten the domain or widen the front"
