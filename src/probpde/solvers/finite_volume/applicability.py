"""Which systems have a finite-volume discretisation, and which of them need it."""

from collections.abc import Hashable

from probpde.errors import SolveError
from probpde.model.formulas.expressions import Maximum, Step, get_symbol_names
from probpde.model.formulas.lookup_tables import Lookup
from probpde.model.system import PdeSystem
from probpde.numerics.caching import BoundedCache, IdentityKey
from probpde.solvers.finite_volume.discrete_form import DiscreteForm

_FORMS = BoundedCache[Hashable, DiscreteForm | str](8)


def get_discrete_form(pde_system: PdeSystem) -> DiscreteForm | str:
    """Return the form of the time-dependent `pde_system`, or why it has none."""

    def derive_form() -> DiscreteForm | str:
        if pde_system.spatial_system is None:
            return "the problem does not depend on time"
        try:
            return DiscreteForm(pde_system.spatial_system)
        except SolveError as error:
            return str(error)

    return _FORMS.get_or_compute(IdentityKey(pde_system), derive_form)


def has_nonsmooth_terms(pde_system: PdeSystem) -> bool:
    """Whether the spatial `pde_system` has a storage term, or a kink or a jump as a function of the solution."""
    assert pde_system.time is not None
    return bool(pde_system.time.storage_terms) or any(
        not get_symbol_names(call).isdisjoint(form.term_names)
        for form in pde_system.forms
        for call in form.expression.atoms(Maximum, Step, Lookup)
    )
