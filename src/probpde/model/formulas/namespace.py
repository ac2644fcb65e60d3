"""The names that a problem declares, and the parsing of formulas with them."""

import ast
import copy
import math
from collections.abc import Mapping, Sequence

from sympy import Add, Expr, Symbol

from probpde.errors import InputError, prefix_errors
from probpde.model.formulas.evaluation import Formula, to_sympy_number
from probpde.model.formulas.expressions import DerivativeSymbols, RandomFieldValue, get_symbol_names
from probpde.model.formulas.lookup_tables import LookupTable
from probpde.model.formulas.parser import is_name
from probpde.model.formulas.regions import NamedRegion
from probpde.model.formulas.table_noise import TableNoise
from probpde.model.formulas.translator import (
    FormulaValue,
    NameResolver,
    Translator,
    reject_delta,
    require_predicate,
    require_scalar,
)


class Namespace:
    """The names that a problem declares, and the parsing of formulas with them.

    >>> Namespace(["u"], ["x"], ["k"], {"flux": "-k*u_x"}).parse_scalar("diff(flux, x)")
    -k*u_xx
    """

    def __init__(
        self,
        fields: Sequence[str],
        coordinates: Sequence[str],
        parameters: Sequence[str],
        definitions: Mapping[str, str | float],
        tables: Mapping[str, LookupTable] | None = None,
        *,
        table_noise: Mapping[str, TableNoise] | None = None,
        functions: Mapping[str, tuple[str, ...]] | None = None,
        renamed: Mapping[str, str] | None = None,
        derivative_symbols: DerivativeSymbols | None = None,
        scalars: Sequence[str] = (),
        regions: Mapping[str, NamedRegion] | None = None,
        covariates: Sequence[str] = (),
    ) -> None:
        """Validate the names and parse every definition.

        Args:
            fields: The names of the solution's fields.
            coordinates: The names of the coordinates, in axis order.
            parameters: The parameter names as formulas write them.
            definitions: The formula or number of each name in `[define]`.
            tables: The lookup tables that formulas can call, by name.
            table_noise: The noise of those of `tables` that have any.
            functions: The coordinates of each of the `parameters` that is an unknown function.
            renamed: The name in expressions and results of each parameter for which it differs.
            derivative_symbols: An existing symbol table, which the experiments of a problem share.
            scalars: The names of the solution's variables that are constant in space.
            regions: The solids and faces of the shapes, whose names differ from all the others.
            covariates: Those of the `parameters` that stand for a column of the data.
        """
        self.covariates = frozenset(covariates)
        self.regions = dict(regions or {})
        self.tables = dict(tables or {})
        self.table_noise = dict(table_noise or {})
        self._table_terms: Mapping[str, Sequence[tuple[Expr, LookupTable]]] = {}
        self.derivative_symbols = derivative_symbols or DerivativeSymbols(fields, coordinates, scalars)
        self.result_names = {name: (renamed or {}).get(name, name) for name in parameters}
        """For each parameter as formulas write it, its name in expressions and in results."""
        self.coordinates = tuple(coordinates)
        self.parameters = tuple(self.result_names.values())
        self._function_coordinates = dict(functions or {})
        self._definitions = dict(definitions)
        self._definition_values: dict[str, FormulaValue] = {}
        self._definition_stack: list[str] = []
        self.declared_names = self._validate_names(
            {
                "fields": fields,
                "scalars": scalars,
                "domain": coordinates,
                "parameters": parameters,
                "define": list(definitions),
                "tables": list(self.tables),
            }
        )
        """For each name, the key of the problem file that declares it."""
        for name in definitions:
            self.resolve_name(name)

    def with_tables(
        self,
        tables: Mapping[str, LookupTable],
        terms: Mapping[str, Sequence[tuple[Expr, LookupTable]]],
        parameters: Sequence[str],
    ) -> Namespace:
        """Return a copy with `tables` replaced. Each of `terms` adds a coefficient times a table to the named one.

        The coefficients may use the new `parameters`, which formulas cannot name.
        """
        namespace = copy.copy(self)
        namespace.tables = {**self.tables, **tables}
        namespace.parameters = (*self.parameters, *parameters)
        namespace._table_terms = terms
        namespace._definition_values = {}
        return namespace

    def build_table_call(self, name: str, argument: Expr) -> Expr:
        terms = [
            coefficient * table.build_call(argument, self.parameters)
            for coefficient, table in self._table_terms.get(name, ())
        ]
        return Add(self.tables[name].build_call(argument, self.parameters), *terms)

    def resolve_name(self, name: str) -> FormulaValue | None:
        """Return the value of `name` in a formula, or None if it is unknown."""
        if name in self._definitions:
            return self._resolve_definition(name)
        if name in self._function_coordinates:
            return RandomFieldValue.from_name(self.result_names[name], self._function_coordinates[name])
        if name in self.coordinates or name in self.result_names:
            return Symbol(self.result_names.get(name, name))
        if term := self.derivative_symbols.parse_term(name):
            return self.derivative_symbols.get_symbol(term)
        return to_sympy_number(math.pi) if name == "pi" else None

    def parse_scalar(self, formula: str | float, resolver: NameResolver | None = None) -> Expr:
        """Return `formula` with its derivatives expanded. `resolver` replaces `resolve_name`."""
        value = self._translate_formula(formula, resolver)
        return self._expand_derivatives(require_scalar(value))

    def parse_observed(self, formula: str, resolver: NameResolver) -> Expr:
        """Like `parse_scalar`, for a formula of position that may also use the columns that `resolver` supplies."""
        translator = Translator(self, formula, resolver)
        return self._expand_derivatives(require_scalar(translator.translate_root(translator.tree.root)))

    def parse_constant(self, formula: str | float) -> float:
        return _evaluate_constant(self.parse_scalar(formula))

    def parse_predicate(self, formula: str, resolver: NameResolver | None = None) -> Expr:
        """Return the indicator function of the predicate `formula`. `resolver` replaces `resolve_name`."""
        value = self._translate_formula(formula, resolver)
        return self._expand_derivatives(require_predicate(value))

    def parse_equation(self, formula: str) -> Expr:
        """Return the left side minus the right side, with its `DeferredDerivative` and `Delta` nodes intact."""
        translator = Translator(self, formula, self.resolve_name)
        match translator.tree.root:
            case ast.Compare(left, [ast.Eq()], [right]):
                difference = ast.BinOp(left, ast.Sub(), right)
                return require_scalar(translator.translate_root(difference))
        raise InputError("an equation needs exactly one '=', as in \"u_xx = 0\"")

    def _expand_derivatives(self, expression: Expr) -> Expr:
        reject_delta(expression)
        return self.derivative_symbols.expand_derivatives(expression)

    def _translate_formula(self, formula: str | float, resolver: NameResolver | None) -> FormulaValue:
        if not isinstance(formula, str):
            return to_sympy_number(formula)
        translator = Translator(self, formula, resolver or self.resolve_name, is_spatial=resolver is None)
        return translator.translate_root(translator.tree.root)

    def _resolve_definition(self, name: str) -> FormulaValue:
        if name in self._definition_values:
            return self._definition_values[name]
        if name in self._definition_stack:
            cycle = [*self._definition_stack[self._definition_stack.index(name) :], name]
            raise InputError(f"the definitions are circular: {' -> '.join(cycle)}")
        self._definition_stack.append(name)
        try:
            with prefix_errors(f"define.{name}"):
                self._definition_values[name] = self._translate_formula(self._definitions[name], None)
        except InputError as error:
            # Name only the invalid definition, not the chain of references that led to it.
            raise InputError("define." + str(error).rpartition("define.")[2]) from None
        self._definition_stack.pop()
        return self._definition_values[name]

    def _validate_names(self, names_by_key: Mapping[str, Sequence[str]]) -> dict[str, str]:
        """Return the key that declares each name, after checking that the names are valid and unambiguous."""
        keys_by_name: dict[str, str] = {}
        for key, names in names_by_key.items():
            for name in names:
                with prefix_errors(key):
                    if not is_name(name):
                        raise InputError(f"'{name}' is not a name; use letters, digits and _, starting with a letter")
                    if name in keys_by_name:
                        raise InputError(f"'{name}' is already declared in {keys_by_name[name]}; rename one")
                    term = self.derivative_symbols.parse_term(name)
                    if term and any(term.orders):
                        raise InputError(f"'{name}' would also parse as a derivative of a field; rename it")
                keys_by_name[name] = key
        return keys_by_name


class PriorCall:
    """The parsed text of a prior, such as `Normal(0, 2*s)` or `GaussianField(x, y, length=0.3)`."""

    def __init__(self, namespace: Namespace, formula: str) -> None:
        self._coordinate_names = namespace.derivative_symbols.coordinates
        self._translator = Translator(namespace, formula, namespace.resolve_name)
        tree = self._translator.tree
        match tree.root:
            case ast.Call(function, arguments, []) if name := tree.get_name(function):
                self.name = name
                self._arguments = arguments
            case _:
                raise InputError(
                    'a prior is a name with arguments, such as "Normal(0, 1)"; known values go in [define]'
                )

    def parse_arguments(self) -> list[Expr]:
        return [require_scalar(self._translator.translate_root(argument)) for argument in self._arguments]

    def parse_coordinates(self) -> tuple[str, ...]:
        """Return the positional arguments, each of which must name a coordinate."""
        positional = [argument for argument in self._arguments if not isinstance(argument, ast.Compare)]
        return tuple(self._coordinate_names[self._translator.parse_axis(argument)] for argument in positional)

    def evaluate_keywords(self) -> dict[str, list[float]]:
        """Return the components of each keyword argument. A scalar has one component."""
        keywords: dict[str, list[float]] = {}
        tree = self._translator.tree
        for argument in self._arguments:
            match argument:
                case ast.Compare(key, [ast.Eq()], [node]) if (name := tree.get_name(key)) and name not in keywords:
                    value = self._translator.translate_root(node)
                    components = value if isinstance(value, tuple) else [require_scalar(value)]
                    keywords[name] = list(map(_evaluate_constant, components))
                case ast.Compare():
                    raise InputError("give each setting once, as in sd=0.5")
        return keywords


def _evaluate_constant(expression: Expr) -> float:
    if names := get_symbol_names(expression):
        raise InputError(f"a constant is needed here, but this depends on '{min(names)}'")
    return float(Formula(expression)({}))
