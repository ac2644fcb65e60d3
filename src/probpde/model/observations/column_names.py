"""Resolution of the names in the formulas of a data block or a lookup table."""

from sympy import Expr, Symbol

from probpde.model.formulas.expressions import get_symbol_names
from probpde.model.formulas.namespace import Namespace
from probpde.model.formulas.translator import FormulaValue


class ColumnResolver:
    """Resolves each name to a declared name or to a column of the table, and records which."""

    def __init__(self, namespace: Namespace) -> None:
        self._namespace = namespace
        self.columns: dict[str, tuple[str, str | None]] = {}
        """By symbol: the column, and any label that it is compared with."""
        self.model_names: set[str] = set()
        """The constants and parameters that were resolved."""

    def add_column(self, name: str) -> Expr:
        """Return the symbol for a column, or for the comparison `column=label`."""
        column, equals_sign, label = name.partition("=")
        symbol = Symbol(f"[{name}]")
        self.columns[symbol.name] = (column, label if equals_sign else None)
        return symbol

    def resolve_observed_name(self, name: str) -> FormulaValue:
        """Resolve a name in `observe`, where every declared name keeps its meaning."""
        declared = self._namespace.resolve_name(name)
        if declared is None or name in self._namespace.covariates:
            return self.add_column(name)
        if self._is_constant_or_parameter(declared):
            self.model_names.add(name)
        return declared

    def resolve_row_name(self, name: str) -> FormulaValue:
        """Resolve a name in a key such as `value` or `at`, where the name of a field or a coordinate is a column."""
        declared = self._namespace.resolve_name(name)
        if declared is None or name in self._namespace.covariates or not self._is_constant_or_parameter(declared):
            return self.add_column(name)
        self.model_names.add(name)
        return declared

    def _is_constant_or_parameter(self, declared: FormulaValue) -> bool:
        return isinstance(declared, Expr) and get_symbol_names(declared) <= set(self._namespace.parameters)
