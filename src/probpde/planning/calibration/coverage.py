"""The rank of the true value in each posterior, and the coverage of the credible intervals over many trials."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
from scipy import special

from probpde.errors import ResultWarning, WarningCode, format_names
from probpde.model.problem import InverseProblem
from probpde.numerics.arrays import Floats, Values

CREDIBLE_LEVELS = (0.5, 0.8, 0.95)
MARGINAL = "marginal"
PLUG_IN = "plug-in"
LIKELIHOODS = (MARGINAL, PLUG_IN)

# The probability that calibrated intervals are rejected, over all quantities and levels together (Bonferroni).
_SIGNIFICANCE_LEVEL = 0.005
# A draw within this relative distance of the true value is a tie. A prediction that is known exactly, such as an
# imposed flux, ties with all its draws.
_TIE_TOLERANCE = 1e-9

type CoverageStatus = Literal["hold", "too narrow", "cautious"]
"""Calibrated, undercovering or conservative, as `summary.json` spells them."""


class RankStatistic(NamedTuple):
    """The position of one true value in one posterior."""

    rank: float
    """The posterior probability below it. Over trials this is uniform if the posteriors are calibrated."""
    z_score: float
    """The posterior mean minus the true value, in posterior sds."""
    sd: float
    is_far_outside: bool
    """Whether it lies beyond every draw by half their range: about 6 sds from the mean, for a Gaussian."""

    @classmethod
    def from_draws(
        cls, true_value: float, draws: Floats, weights: Floats | None, generator: np.random.Generator
    ) -> RankStatistic:
        """`draws` and any `weights` have shape (draws,). `generator` breaks ties."""
        tolerance = _TIE_TOLERANCE * abs(true_value)
        fraction_below = np.average(draws < true_value - tolerance, weights=weights)
        fraction_tied = np.average(np.abs(draws - true_value) <= tolerance, weights=weights)
        rank = fraction_below + generator.random() * fraction_tied
        mean = np.average(draws, weights=weights)
        sd = np.sqrt(np.average((draws - mean) ** 2, weights=weights))
        z_score = (mean - true_value) / (sd + tolerance + 1e-150)
        midrange = (draws.min() + draws.max()) / 2
        is_far_outside = abs(true_value - midrange) > np.ptp(draws) + tolerance
        return cls(float(rank), float(z_score), float(sd), bool(is_far_outside))


@dataclass(frozen=True)
class Trial:
    """One synthetic data set and its fit."""

    status: Literal["judged", "unresolved", "no-data"]
    """As `summary.json` spells it. A trial that was scored is "judged"."""
    true_values: Values
    failure_reason: str = ""
    rank_statistics: Mapping[str, Mapping[str, RankStatistic]] = field(default_factory=dict)
    """By likelihood, then by quantity."""
    solvers: Mapping[str, str] = field(default_factory=dict)
    """Descriptions of the solvers, under the keys "data" and "fit"."""
    unsolvable_draw_count: int = 0
    """How many earlier draws from the prior were rejected because the equations have no solution there."""

    @property
    def is_scored(self) -> bool:
        return self.status == "judged"

    @property
    def has_far_miss(self) -> bool:
        return any(statistic.is_far_outside for statistic in self.rank_statistics.get(MARGINAL, {}).values())


class Coverage(NamedTuple):
    covered_count: int
    run_count: int

    @property
    def fraction(self) -> float:
        return self.covered_count / self.run_count

    @property
    def confidence_interval(self) -> tuple[float, float]:
        """The 95% Clopper-Pearson interval."""
        from scipy.stats import binomtest

        lower, upper = binomtest(self.covered_count, self.run_count).proportion_ci()
        return float(lower), float(upper)


@dataclass(frozen=True)
class CalibrationResult:
    problem: InverseProblem
    """Has the priors that were drawn from."""
    trials: Sequence[Trial]
    notes: Sequence[str]
    """How the noise was simulated, where the problem does not specify it."""

    @cached_property
    def scored_trials(self) -> list[Trial]:
        return [trial for trial in self.trials if trial.is_scored]

    @property
    def quantity_names(self) -> list[str]:
        return [*self.problem.priors, *self.problem.predictions] if self.scored_trials else []

    def get_rank_statistics(self, likelihood: str, name: str) -> list[RankStatistic]:
        return [
            trial.rank_statistics[likelihood][name]
            for trial in self.scored_trials
            if likelihood in trial.rank_statistics
        ]

    def get_ranks(self, likelihood: str, name: str) -> Floats:
        return np.array([statistic.rank for statistic in self.get_rank_statistics(likelihood, name)])

    def compute_coverage(self, likelihood: str, name: str, level: float) -> Coverage:
        """Return the coverage of the central credible interval with probability `level`."""
        ranks = self.get_ranks(likelihood, name)
        is_covered = np.abs(ranks - 0.5) <= level / 2
        return Coverage(int(is_covered.sum()), len(ranks))

    def compute_p_values(self, likelihood: str, name: str) -> tuple[float, float]:
        """Return the binomial p-values of undercoverage and of overcoverage, each the minimum over the levels."""
        undercoverage_p_values = []
        overcoverage_p_values = []
        for level in CREDIBLE_LEVELS:
            covered_count, run_count = self.compute_coverage(likelihood, name, level)
            undercoverage_p_values.append(float(special.bdtr(covered_count, run_count, level)))
            overcoverage_p_values.append(float(special.bdtr(run_count - covered_count, run_count, 1 - level)))
        return min(undercoverage_p_values), min(overcoverage_p_values)

    def classify_coverage(self, likelihood: str, name: str) -> CoverageStatus:
        undercoverage_p_value, overcoverage_p_value = self.compute_p_values(likelihood, name)
        test_count = len(CREDIBLE_LEVELS) * len(self.quantity_names)
        if undercoverage_p_value * test_count < _SIGNIFICANCE_LEVEL:
            return "too narrow"
        if overcoverage_p_value * test_count < _SIGNIFICANCE_LEVEL:
            return "cautious"
        return "hold"

    @cached_property
    def warnings(self) -> list[ResultWarning]:
        warnings = list(self._iterate_failure_warnings())
        if self.scored_trials:
            warnings += self._iterate_coverage_warnings()
        return warnings

    def _iterate_failure_warnings(self) -> Iterator[ResultWarning]:
        failed_trials = [trial for trial in self.trials if not trial.is_scored]
        if not failed_trials:
            return
        unresolved_count = sum(trial.status == "unresolved" for trial in failed_trials)
        count_by_cause = {
            "had an unresolved fit": unresolved_count,
            "had no verified solve to generate data": len(failed_trials) - unresolved_count,
        }
        causes = " and ".join(f"{count} {cause}" for cause, count in count_by_cause.items() if count)
        first_number = next(number for number, trial in enumerate(self.trials, start=1) if not trial.is_scored)
        yield ResultWarning(
            WarningCode.UNRESOLVED if len(failed_trials) > len(self.scored_trials) else WarningCode.UNTESTED,
            f"Of {len(self.trials)} runs, {causes}. The coverage excludes them, and the report lists them. If their "
            f"parameter values cannot occur, narrow the priors. The first was run {first_number}: "
            f"{failed_trials[0].failure_reason}",
        )

    def _iterate_coverage_warnings(self) -> Iterator[ResultWarning]:
        far_miss_numbers = [str(number) for number, trial in enumerate(self.trials, start=1) if trial.has_far_miss]
        if names := self._format_quantities(MARGINAL, "too narrow"):
            yield ResultWarning(
                WarningCode.UNRESOLVED,
                f"The credible intervals contain the true value too rarely for {names}, where the coverage of the 95% "
                "interval should be 95%. Do not rely on them. If `points` or `method` is set, omit it.",
            )
        elif far_miss_numbers:
            yield ResultWarning(
                WarningCode.FAR_MISS,
                f"The true value lies far outside the posterior in run {format_names(far_miss_numbers)}. A mode may "
                "have been missed there.",
            )
        if names := self._format_quantities(MARGINAL, "cautious"):
            yield ResultWarning(
                WarningCode.CAUTIOUS,
                f"The credible intervals for {names} are conservative: their coverage exceeds their nominal level. "
                "That is common where solver error is significant, and more points would narrow them.",
            )
        if names := self._format_quantities(PLUG_IN, "too narrow"):
            yield ResultWarning(
                WarningCode.PLUG_IN,
                "With the plug-in likelihood, which ignores solver error, the 95% credible intervals contain the true "
                f"value too rarely: {names}.",
            )

    def _format_quantities(self, likelihood: str, status: CoverageStatus) -> str:
        """List the quantities that have `status`, each with its coverage at the highest level."""
        names = [name for name in self.quantity_names if self.classify_coverage(likelihood, name) == status]
        return format_names(
            f"{name} ({self.compute_coverage(likelihood, name, CREDIBLE_LEVELS[-1]).fraction:.0%})" for name in names
        )
