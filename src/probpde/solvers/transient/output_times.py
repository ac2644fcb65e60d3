"""The times at which a transient solution is needed, and therefore where its error is measured."""

import numpy as np

from probpde.model.pde.time_events import TimeBreakpoints
from probpde.model.system import PdeSystem
from probpde.numerics.arrays import Floats, Values, generate_halton_points
from probpde.numerics.functionals import Functionals

# For this fraction of the span after the start or an impulse, no number of points would be enough.
_INITIAL_LAYER_FRACTION = 0.004


class OutputTimes:
    """For inference, only the times of the measurements and predictions count; otherwise the whole span does.

    Attributes:
        times: The times after the start at which the observations evaluate the solution, sorted. It may be empty.
    """

    def __init__(self, pde_system: PdeSystem, values: Values, *, for_inference: bool) -> None:
        """`pde_system` is the spatial system of a time-dependent problem."""
        time_dependence = pde_system.time
        assert time_dependence is not None
        self._time_dependence = time_dependence
        self._values = values
        self._span = time_dependence.stop - time_dependence.start
        time_arrays: list[Floats] = [np.empty(0)]
        for observation in pde_system.observations:
            if for_inference and observation.quantity.needs_solver:
                _, functionals = observation.evaluate(values, _evaluate_placeholder)
                time_arrays.append(functionals.points[:, time_dependence.domain.time_axis])
        times = np.sort(np.concatenate(time_arrays))
        self.times: Floats = times[times > time_dependence.start]

    def add_probe_times(self, points: Floats) -> Floats:
        """Return the spatial `points` as points in space and time, with times that represent the outputs."""
        domain = self._time_dependence.domain
        fractions = generate_halton_points(len(points), domain.dimension + 1)[:, -1]
        if len(self.times):
            times = self.times[(fractions * len(self.times)).astype(int)]
        else:
            times = self.skip_initial_layers(self._time_dependence.start + fractions * self._span)
        return np.insert(points, domain.time_axis, times, axis=1)

    def add_weighted_probe_times(self, points: Floats, weights: Floats) -> tuple[Floats, Floats]:
        """Like `add_probe_times`, but without outputs the early times are denser, since most of the error is there."""
        if len(self.times):
            return self.add_probe_times(points), weights
        domain = self._time_dependence.domain
        roots = generate_halton_points(len(points), domain.dimension + 1)[:, -1]
        times = self.skip_initial_layers(self._time_dependence.start + roots**2 * self._span)
        return np.insert(points, domain.time_axis, times, axis=1), weights * roots / (weights @ roots)

    def find_first_delay(self) -> float:
        """Return how long after the start the solution is first needed."""
        start = self._time_dependence.start
        return float(self.times[0] if len(self.times) else self.skip_initial_layers(np.array([start]))[0]) - start

    def find_delays_after_jumps(self, breakpoints: TimeBreakpoints) -> Floats:
        """Return how soon after the start and after each jump the solution is needed, at the latest by the next."""
        edges = np.r_[breakpoints.edges[0], breakpoints.jumps, breakpoints.edges[-1]]
        if not len(self.times):
            return np.minimum(np.diff(edges), _INITIAL_LAYER_FRACTION * self._span)
        indices = np.searchsorted(self.times, edges[:-1] + self._time_dependence.resolution, side="right")
        return np.minimum(np.r_[self.times, np.inf][indices], edges[1:]) - edges[:-1]

    def select_earliest_times(self, breakpoints: TimeBreakpoints) -> Floats:
        """Return the output time that is soonest after a jump or the start, and one for each later decade."""
        delays = breakpoints.compute_delays(self.times)
        order = np.argsort(delays, kind="stable")
        _, first_in_decade = np.unique(np.floor(np.log10(delays[order])), return_index=True)
        return self.times[order[first_in_decade]]

    def skip_initial_layers(self, times: Floats) -> Floats:
        """Move each of `times` that is just after the start or an impulse to the end of that initial layer."""
        time_dependence = self._time_dependence
        duration = _INITIAL_LAYER_FRACTION * self._span
        impulse_times = time_dependence.breakpoint_finder(self._values).impulses
        for event_time in np.unique(np.r_[time_dependence.start, impulse_times]):
            is_in_layer = (times >= event_time) & (times < event_time + duration)
            times = np.where(is_in_layer, np.minimum(event_time + duration, time_dependence.stop), times)
        return times


def _evaluate_placeholder(functionals: Functionals) -> Floats:
    """Stand in for the solution where only an observation's points are needed."""
    return np.ones(len(functionals))
