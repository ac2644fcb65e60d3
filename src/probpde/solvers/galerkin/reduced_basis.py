"""Galerkin projection of a linear problem on a small subspace, which grows along preconditioned residuals.

The error is controlled in the Laplace domain: (K + s·M)·x = b must hold for each input b at a few frequencies s on a
line to the right of the imaginary axis, or at s = 0 for a steady problem. With the problem's own factorisations as
preconditioners, the subspace is a rational Krylov space. With those of other parameter values, it is a reduced basis,
and no new factorisation is needed.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy.sparse
from numpy.typing import NDArray

from probpde.errors import SolveError
from probpde.linalg.finite_element_solver import LinearSolver
from probpde.numerics.arrays import Floats
from probpde.solvers.galerkin.discretisation import Discretisation
from probpde.solvers.galerkin.linear_problem import AffineMatrix, LinearProblem

_MAX_ITERATIONS = 120
# A vector that keeps less than this fraction of its norm after orthogonalisation is already in the subspace.
_MIN_INDEPENDENT_FRACTION = 1e-11
# Residual directions below this fraction of the largest wait for a later iteration.
_MIN_DIRECTION_FRACTION = 0.03
# A field that is smaller than this fraction of the largest may be rounding error, so it gets no relative accuracy.
_MIN_FIELD_FRACTION = 1e-6
# Between two tests of a Krylov space it gains this many vectors, plus one for every so many that it has. The limit
# keeps successive powers of one resolvent independent.
_MIN_POWER_COUNT = 4
_VECTORS_PER_EXTRA_POWER = 5
_MAX_POWER_COUNT = 6
# An operator with more terms is summed before it is applied, since an image of each would take too much memory.
_MAX_STORED_IMAGES = 5
# The number of random projections that estimate a residual's norm, typically within a factor of 1.5.
_SKETCH_SIZE = 5
# Of the domain: within this distance of a point source, errors are relative to its singularity.
_SOURCE_RADIUS_FRACTION = 0.05


class BasisLimitError(SolveError):
    """The subspace would have to be too large."""


@dataclass(frozen=True, eq=False)
class Resolvent:
    """The factorisation of K + `shift`·M, and the frequencies for which it is the preconditioner."""

    shift: float
    frequencies: NDArray[np.complex128]
    matrix: scipy.sparse.csr_array
    solver: LinearSolver

    @cached_property
    def row_scales(self) -> Floats:
        """Makes residuals comparable between rows."""
        diagonal = np.abs(self.matrix.diagonal())
        return 1 / np.sqrt(np.where(diagonal > 0, diagonal, np.median(diagonal) or 1.0))


class Subspace:
    """The span of `basis`. It keeps the products of fixed matrices with it, and inherits those of its first vectors."""

    def __init__(self, basis: Floats, prefix: Subspace | None = None) -> None:
        self.basis = basis
        self._prefix = prefix
        self._images: dict[object, Floats] = {}

    @property
    def size(self) -> int:
        return self.basis.shape[1]

    def apply_matrix(self, matrix: AffineMatrix) -> Floats:
        if len(matrix.terms) > _MAX_STORED_IMAGES:
            return matrix @ self.basis
        image = np.zeros(self.basis.shape)
        for factor, term, key in zip(matrix.factors, matrix.terms, matrix.keys, strict=True):
            image += factor * (term @ self.basis if key is None else self._get_image(term, key))
        return image

    def _get_image(self, term: scipy.sparse.csr_array, key: object) -> Floats:
        if key not in self._images:
            prefix = self._prefix
            if prefix is None:
                self._images[key] = term @ self.basis
            else:
                self._images[key] = np.hstack([prefix._get_image(term, key), term @ self.basis[:, prefix.size :]])
        return self._images[key]


class BasisBuilder:
    """Enlarges subspaces with one set of resolvents.

    Each variable has its own orthonormal vectors, so that neither units nor the scaling of an equation matter, and
    the scalars are not reduced.
    """

    def __init__(self, discretisation: Discretisation, resolvents: Sequence[Resolvent], inputs: Floats) -> None:
        """The responses to `inputs` set the relative weights of the variables in errors."""
        self._discretisation = discretisation
        self.resolvents = resolvents
        self._inputs = inputs
        self._responses = [resolvent.solver.solve(select_nonzero_columns(inputs), 1e-6) for resolvent in resolvents]
        responses = np.hstack(self._responses)
        responses /= np.linalg.norm(responses, axis=0) + 1e-300
        norms = np.sqrt(np.bincount(discretisation.state_variables, (responses**2).sum(axis=1))) + 1e-150
        weights = 1 / np.maximum(norms, _MIN_FIELD_FRACTION * norms.max())
        weights[len(discretisation.spaces) :] = 0
        self._weights = ((weights / weights.max())[discretisation.state_variables] * _weigh_sources(discretisation))[
            :, None
        ]

    def create_initial_subspace(self) -> Subspace:
        discretisation = self._discretisation
        field_size = discretisation.starts[len(discretisation.spaces)]
        scalar_vectors = np.eye(discretisation.size, discretisation.size - field_size, -field_size)
        return Subspace(np.hstack([scalar_vectors, self._orthonormalise(scalar_vectors, np.hstack(self._responses))]))

    def enlarge_subspace(
        self, subspace: Subspace, problem: LinearProblem, inputs: Floats, tolerance: float, max_size: int
    ) -> tuple[Subspace, list[Floats]]:
        """Add vectors until `problem` is solved for `inputs` to a relative `tolerance`.

        Returns:
            The new subspace, and the projections on it of `problem.inputs`, the stiffness and any mass.
        """
        is_krylov = inputs is self._inputs
        inputs = select_nonzero_columns(inputs)
        if is_krylov:
            sizes = [np.linalg.norm(self._weights * response, axis=0) for response in self._responses]
        else:
            sizes = list(
                np.sqrt(np.mean((self.sketch.T @ inputs).reshape(len(self.resolvents), _SKETCH_SIZE, -1) ** 2, axis=1))
            )
        basis = subspace.basis
        matrices = [problem.stiffness, problem.mass] if problem.forcing else [problem.stiffness]
        images = [subspace.apply_matrix(matrix) for matrix in matrices]
        for _ in range(_MAX_ITERATIONS):
            projections = [basis.T @ array for array in (inputs, *images)]
            candidates = []
            for resolvent, size in zip(self.resolvents, sizes if inputs.size else [], strict=bool(inputs.size)):
                residuals = _compute_residuals(resolvent.frequencies, projections, [inputs, *images]) / (size + 1e-300)
                candidates.append(self._find_corrections(resolvent, residuals, tolerance))
                if problem.forcing and is_krylov and candidates[-1].size:
                    candidates += self._apply_powers(resolvent, problem, candidates[-1], basis.shape[1])
            added = self._orthonormalise(basis, np.hstack([basis[:, :0], *candidates]))
            if not added.size:
                result = subspace if basis is subspace.basis else Subspace(basis, subspace)
                return result, [basis.T @ problem.inputs, *projections[1:]]
            if basis.shape[1] + added.shape[1] > max_size:
                break
            basis = np.hstack([basis, added])
            images = [np.hstack([image, matrix @ added]) for image, matrix in zip(images, matrices, strict=True)]
        raise BasisLimitError(f"the solution needs a basis of more than {basis.shape[1]} vectors")

    @cached_property
    def sketch(self) -> Floats:
        """For each resolvent, vectors whose products with a residual are random projections of its correction."""
        signs = np.random.default_rng(0).choice([-1.0, 1.0], (len(self._weights), _SKETCH_SIZE))
        return np.hstack(
            [resolvent.solver.solve_transposed(self._weights * signs, 1e-3) for resolvent in self.resolvents]
        )

    def _find_corrections(self, resolvent: Resolvent, residuals: NDArray[np.complex128], tolerance: float) -> Floats:
        """`residuals` has shape (frequencies, unknowns, inputs). Its rank is low, so few solves precondition all."""
        columns = np.hstack([*residuals.real, *(residuals.imag if np.iscomplexobj(residuals) else ())])
        scaled = columns * resolvent.row_scales[:, None]
        scaled /= np.abs(scaled).max(initial=0) or 1.0
        eigenvalues, directions = np.linalg.eigh(scaled.T @ scaled)
        directions = directions[:, eigenvalues > _MIN_DIRECTION_FRACTION**2 * eigenvalues.max(initial=0)]
        corrections = resolvent.solver.precondition(columns @ directions, tolerance)
        errors = np.linalg.norm(self._weights * corrections, axis=0) * np.abs(directions).max(axis=0, initial=0)
        return corrections[:, errors > tolerance]

    def _apply_powers(self, resolvent: Resolvent, problem: LinearProblem, vectors: Floats, size: int) -> list[Floats]:
        """Continue the Krylov sequence of `vectors`, which is cheaper than an iteration for each new vector."""
        powers = [vectors]
        count = _MIN_POWER_COUNT + size // _VECTORS_PER_EXTRA_POWER
        for _ in range(min(count // (len(self.resolvents) * vectors.shape[1]), _MAX_POWER_COUNT)):
            powers.append(resolvent.solver.precondition(problem.mass @ (powers[-1] / np.abs(powers[-1]).max()), 1e-6))
        return powers[1:]

    def _orthonormalise(self, basis: Floats, candidates: Floats) -> Floats:
        """Return vectors that extend `basis` to contain each field's part of `candidates`."""
        discretisation = self._discretisation
        slices = [discretisation.get_slice(field) for field in range(len(discretisation.spaces))]
        blocks = []
        for rows in slices:
            own_basis = basis[rows] if len(slices) == 1 else basis[rows][:, basis[rows].any(axis=0)]
            added = _extend_orthonormal_basis(own_basis, candidates[rows])
            blocks.append(np.zeros((discretisation.size, added.shape[1])))
            blocks[-1][rows] = added
        return np.hstack(blocks)


class ReducedBasis:
    """A fixed subspace. Its cost for each parameter value is independent of the mesh where the operator is affine."""

    def __init__(self, basis: Floats, builder: BasisBuilder) -> None:
        self.basis = basis
        self._frequencies = [resolvent.frequencies for resolvent in builder.resolvents]
        self._test_vectors = np.hstack([basis, builder.sketch])
        self._fixed_projections: dict[object, Floats] = {}

    def project_problem(self, problem: LinearProblem) -> list[Floats]:
        """Return the inputs, the stiffness and the mass. Rows beyond the basis size are for `estimate_error`."""
        inputs = self._test_vectors.T @ problem.inputs
        return [inputs, self._project_matrix(problem.stiffness), self._project_matrix(problem.mass)]

    def estimate_error(self, projections: Sequence[Floats]) -> float:
        """Return the relative error for the worst input and frequency."""
        size = self.basis.shape[1]
        projections = [select_nonzero_columns(projections[0]), *projections[1:]]
        errors = []
        for index, frequencies in enumerate(self._frequencies):
            sketches = [array[size + index * _SKETCH_SIZE :][:_SKETCH_SIZE] for array in projections]
            residuals = _compute_residuals(frequencies, [array[:size] for array in projections], sketches)
            errors.append(np.linalg.norm(residuals, axis=1) / (np.linalg.norm(sketches[0], axis=0) + 1e-300))
        return float(np.concatenate(errors).max(initial=0))

    def _project_matrix(self, matrix: AffineMatrix) -> Floats:
        total = np.zeros((self._test_vectors.shape[1], self.basis.shape[1]))
        for factor, term, key in zip(matrix.factors, matrix.terms, matrix.keys, strict=True):
            projection = self._fixed_projections.get(key)
            if projection is None:
                projection = self._test_vectors.T @ (term @ self.basis)
                if key is not None:
                    self._fixed_projections[key] = projection
            total += factor * projection
        return total


def _weigh_sources(discretisation: Discretisation) -> Floats:
    """Return a weight for each unknown that cancels the 1/r of point sources, which would dominate every norm."""
    domain = discretisation.pde_system.domain
    weights = np.ones(discretisation.size)
    for source in discretisation.pde_system.point_sources:
        if len(source.axes) == 3:
            offsets = discretisation.layout.points - source.compute_location(domain, discretisation.reference_values)
            distances = np.linalg.norm(np.nan_to_num(offsets / domain.widths, nan=1), axis=1)
            weights = np.minimum(weights, np.maximum(distances / _SOURCE_RADIUS_FRACTION, 1e-6))
    return weights


def select_nonzero_columns(array: Floats) -> Floats:
    return array[:, array.any(axis=0)]


def solve_dense[Scalar: np.inexact](matrices: NDArray[Scalar], rhs: Floats) -> NDArray[Scalar]:
    """Rows are equilibrated, since their units differ between variables."""
    scales = np.abs(matrices).max(axis=-1, keepdims=True, initial=1e-300)
    try:
        return np.linalg.solve(matrices / scales, rhs / scales).astype(matrices.dtype, copy=False)
    except np.linalg.LinAlgError:
        raise BasisLimitError("the projected equations are singular") from None


def _compute_residuals(
    frequencies: NDArray[np.complex128], projections: Sequence[Floats], arrays: Sequence[Floats]
) -> NDArray[np.complex128]:
    """Return b − (K + s·M)·V·a for the projected solution a, with shape (frequencies, rows, inputs).

    Args:
        frequencies: The values of s.
        projections: Vᵀb, VᵀKV and, unless the problem is steady, VᵀMV.
        arrays: b, KV and MV, or the same linear combinations of their rows.
    """
    if not frequencies.any():
        return (arrays[0] - arrays[1] @ solve_dense(projections[1], projections[0]))[None]
    shifts = frequencies[:, None, None]
    coefficients = solve_dense(projections[1] + shifts * projections[2], projections[0])

    def multiply_real(matrix: Floats, stack: NDArray[np.complex128]) -> NDArray[np.complex128]:
        """A mixed product would copy the large matrix to complex numbers."""
        columns = (
            np.ascontiguousarray(stack.transpose(1, 0, 2)).view(float).reshape(stack.shape[1], 2 * stack[:, 0].size)
        )
        return (matrix @ columns).view(complex).reshape(len(matrix), len(stack), -1).transpose(1, 0, 2)

    return arrays[0] - multiply_real(arrays[1], coefficients) - multiply_real(arrays[2], shifts * coefficients)


def _extend_orthonormal_basis(basis: Floats, candidates: Floats) -> Floats:
    """Return orthonormal vectors for the part of `candidates` outside the span of `basis`."""
    candidates = select_nonzero_columns(candidates)
    candidates = candidates / np.abs(candidates).max(axis=0)
    candidates /= np.linalg.norm(candidates, axis=0)
    # Normalising amplifies what rounding leaves of the old vectors, so the second pass removes it again.
    for threshold in (_MIN_INDEPENDENT_FRACTION, 0.5):
        candidates = candidates - basis @ (basis.T @ candidates)
        vectors, singular_values, _ = np.linalg.svd(candidates, full_matrices=False)
        candidates = vectors[:, singular_values > threshold]
    return candidates
