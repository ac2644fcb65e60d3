"""The groups of measurements that share equations, and differ in some parameters or constants."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from sympy import Expr

from probpde.numerics.arrays import Floats, Indices


@dataclass(frozen=True)
class Specimens:
    """The specimens of a *template*: a problem whose equations and priors are those of any one specimen.

    A template's priors have each local parameter once. They also have each covariate, with a prior that spans its
    values, so that the solvers take it as an input.
    """

    column: str
    """What a specimen is called, which is usually the column of its labels."""
    labels: tuple[str, ...]
    local_names: tuple[str, ...]
    """The parameters of which each specimen has its own value."""
    covariates: Mapping[str, Floats]
    """The known constants of which each specimen has its own value, each of shape (specimens,)."""
    row_specimens: tuple[Indices, ...]
    """For each data block, the index of the specimen of each row."""
    local_predictions: tuple[str, ...]
    """The predictions of which each specimen has its own value."""
    solver_inputs: tuple[Expr, ...]
    """The formulas of parameters and covariates that determine the noise-free measurements and the predictions."""
    prediction_specimens: Mapping[str, int] = field(default_factory=dict)
    """For a prediction that is reported for only one specimen, the index of that specimen."""
    are_experiments: bool = False
    """Whether the user declared the specimens as experiments."""

    def __len__(self) -> int:
        return len(self.labels)

    def is_local(self, name: str) -> bool:
        """Return whether a parameter or a prediction is reported for each specimen."""
        return name in self.local_names or (name in self.local_predictions and name not in self.prediction_specimens)

    def expand_name(self, name: str) -> list[str]:
        """Return the names under which a parameter or a prediction is reported. A covariate has none."""
        if name in self.covariates:
            return []
        if self.is_local(name):
            return [f"{name}[{label}]" for label in self.labels]
        return [name]
