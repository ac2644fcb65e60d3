"""The direct methods for an equilibrated finite-element matrix, from the fastest to the most stable."""

import weakref
from enum import Enum, auto

import numpy as np
import scipy.sparse

from probpde.errors import SolveError
from probpde.linalg.assembly_tree import AssemblyTree
from probpde.linalg.equilibration import is_symmetric
from probpde.linalg.multifrontal import MultifrontalCholesky, MultifrontalLu, NotPositiveDefiniteError
from probpde.linalg.nested_dissection import dissect_matrix
from probpde.linalg.sparse_lu import SINGULAR_MESSAGE, Factors, factorise_with_superlu
from probpde.linalg.unknown_layout import UnknownLayout
from probpde.numerics.arrays import Floats
from probpde.numerics.memory import require_bytes

# A matrix with a smaller eigenvalue is singular to within the rounding error of its assembly.
_MIN_EIGENVALUE = 1e-14
_PIVOT_THRESHOLD = 0.01
# A singular matrix amplifies a random vector by about 1e16 / √unknowns. Below this, a second solve is unnecessary.
_MIN_SUSPECT_AMPLIFICATION = 1e9

_trees: weakref.WeakKeyDictionary[UnknownLayout, AssemblyTree] = weakref.WeakKeyDictionary()


class DirectMethod(Enum):
    CHOLESKY = auto()
    LU = auto()
    THRESHOLD_LU = auto()
    """SuperLU with a preference for diagonal pivots. It is only for small matrices."""
    PIVOTED_LU = auto()
    """SuperLU with partial pivoting over whole columns."""

    @property
    def relative_size(self) -> int:
        """The memory and the time, as multiples of those of Cholesky."""
        return {DirectMethod.CHOLESKY: 1, DirectMethod.LU: 2, DirectMethod.PIVOTED_LU: 8}[self]


class NullVectorError(SolveError):
    """The matrix is singular. `vector` has norm 1, and the matrix maps it to nearly zero."""

    def __init__(self, vector: Floats) -> None:
        super().__init__(SINGULAR_MESSAGE)
        self.vector = vector


def list_direct_methods(matrix: scipy.sparse.csr_array) -> list[DirectMethod]:
    """Return the methods that may suit `matrix`, the fastest first."""
    may_be_definite = (matrix.diagonal() > 0).all() and is_symmetric(matrix)
    return [DirectMethod.CHOLESKY, DirectMethod.LU, DirectMethod.PIVOTED_LU][0 if may_be_definite else 1 :]


def get_assembly_tree(matrix: scipy.sparse.csr_array, layout: UnknownLayout) -> AssemblyTree:
    """Return the tree of `matrix`. That of the latest pattern is cached for as long as `layout` exists."""
    tree = _trees.get(layout)
    if tree is None or not tree.has_pattern_of(matrix):
        tree = _trees[layout] = AssemblyTree(matrix, dissect_matrix(matrix, layout))
    return tree


def estimate_factor_bytes(tree: AssemblyTree, method: DirectMethod) -> float:
    return 8.0 * method.relative_size * tree.estimate_peak_entry_count()


def factorise_directly(matrix: scipy.sparse.csr_array, layout: UnknownLayout, methods: list[DirectMethod]) -> Factors:
    """Factorise with the first of `methods` that applies, removing it and those before it from the list.

    Raises:
        SolveError: If the matrix is singular, if the factors do not fit in memory, or if no method is left.
    """
    while methods:
        method = methods.pop(0)
        if method is not DirectMethod.THRESHOLD_LU:
            tree = get_assembly_tree(matrix, layout)
            require_bytes(estimate_factor_bytes(tree, method), f"factorising {matrix.shape[0]:,} unknowns")
        factors: Factors
        try:
            match method:
                case DirectMethod.CHOLESKY:
                    factors = MultifrontalCholesky(matrix, tree)
                case DirectMethod.LU:
                    factors = MultifrontalLu(matrix, tree)
                case DirectMethod.THRESHOLD_LU:
                    factors = factorise_with_superlu(matrix, "MMD_AT_PLUS_A", _PIVOT_THRESHOLD, SymmetricMode=True)
                case DirectMethod.PIVOTED_LU:
                    factors = factorise_with_superlu(matrix, pivot_threshold=1.0)
        except NotPositiveDefiniteError:
            continue
        _check_regularity(factors, matrix.shape[0])
        return factors
    raise SolveError(SINGULAR_MESSAGE)


def _check_regularity(factors: Factors, size: int) -> None:
    """Raise `SolveError` if inverse iteration finds a null vector. A compatible right-hand side would not reveal it.

    The second step estimates an eigenvalue. Unlike the norm of the inverse, which the first step estimates, it is
    not inflated where one field drives another.
    """
    weights = np.random.default_rng(0).uniform(0.5, 1.5, size)
    vector = np.full(size, size**-0.5)
    for max_amplification in (_MIN_SUSPECT_AMPLIFICATION, 1 / _MIN_EIGENVALUE):
        vector = factors.solve(weights * vector)
        amplification = np.linalg.norm(vector)
        if amplification < max_amplification:
            return
        vector /= amplification
    raise NullVectorError(vector)
