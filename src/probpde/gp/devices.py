"""The CPU and GPU backends for large dense matrices.

The formulas elsewhere are written once, in NumPy calls that also dispatch to CuPy arrays.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import lapack

from probpde.errors import InputError, SolveError, truncate_text
from probpde.gp.cuda_codegen import generate_entry_source
from probpde.gp.kernels import AbstractKernel
from probpde.numerics.arrays import Floats, split_evenly
from probpde.numerics.functionals import Functionals

type BlockFunction = Callable[[AbstractKernel, Functionals, Functionals], Floats]
"""Computes one block of a Gram matrix from the kernel, the left functionals and the right functionals."""


class TileSize(NamedTuple):
    """The target size of the tiles in which a Gram matrix is assembled."""

    entry_count: int
    column_count: int


class Device:
    """The CPU backend, and the base class of `Gpu`. `Functionals` always stay on the host."""

    name = "cpu"
    # The temporaries of a tile this small stay in the CPU cache.
    tile = TileSize(entry_count=16_000, column_count=400)

    def __reduce__(self) -> tuple[Any, ...]:
        return get_device, (self.name,)

    def select_for_size(self, entry_count: float) -> Device:
        """Return this device, or the CPU if latency would dominate a computation on `entry_count` entries."""
        return self

    def to_device(self, array: Any) -> Any:
        return array

    def to_host(self, array: Any) -> Floats:
        return array

    def allocate_zeros(self, shape: tuple[int, ...]) -> Floats:
        return np.zeros(shape)

    def evaluate_block(
        self, compute_block: BlockFunction, kernel: AbstractKernel, left: Functionals, right: Functionals
    ) -> Floats:
        return compute_block(kernel, left, right)

    def try_cholesky(self, matrix: Floats) -> Floats | None:
        """Factorise in place a symmetric `matrix` of which only the lower triangle is filled.

        Returns:
            The upper Cholesky factor, or None if the matrix is not positive definite.
        """
        # The transpose of a C-ordered lower triangle is the Fortran-ordered upper triangle that LAPACK expects.
        upper, info = lapack.dpotrf(matrix.T, clean=False, overwrite_a=True)
        return None if info else upper

    def solve_triangular(self, upper: Floats, rhs: Floats, *, transposed: bool = False) -> Floats:
        """Solve with `upper` or its transpose. `rhs` may be overwritten."""
        return lapack.dtrtrs(upper, rhs, trans=int(transposed), overwrite_b=True)[0]


@contextmanager
def _translate_memory_error() -> Iterator[None]:
    """Raise `SolveError` for a failed allocation, so that refinement keeps its last level."""
    try:
        yield
    except MemoryError as error:
        raise SolveError(f"the GPU has too little memory for this many points ({str(error).rstrip('.')})") from None


class Gpu(Device):
    """The CuPy backend."""

    name = "gpu"
    tile = TileSize(entry_count=64_000_000, column_count=8000)
    min_entry_count = 500_000
    panel_size = 8192

    def __init__(self) -> None:
        try:
            import cupy
            import cupyx.scipy.linalg

            cupy.cuda.Device().synchronize()
        except (ImportError, RuntimeError) as error:
            raise InputError(
                f'solver.device: "gpu" needs CuPy and an NVIDIA GPU ({truncate_text(str(error), 100)}); '
                'install the extra "gpu" (CUDA 12) or "gpu-cuda13", or remove the key'
            ) from None
        self._cupy = cupy
        self._cupyx = cupyx
        self._cuda_kernels: dict[object, Any] = {}

    def select_for_size(self, entry_count: float) -> Device:
        return self if entry_count >= self.min_entry_count else CPU

    @_translate_memory_error()
    def to_device(self, array: Any) -> Any:
        return self._cupy.asarray(array)

    def to_host(self, array: Any) -> Floats:
        return self._cupy.asnumpy(array)

    @_translate_memory_error()
    def allocate_zeros(self, shape: tuple[int, ...]) -> Floats:
        return self._cupy.zeros(shape)

    @_translate_memory_error()
    def evaluate_block(
        self, compute_block: BlockFunction, kernel: AbstractKernel, left: Functionals, right: Functionals
    ) -> Floats:
        """Run `compute_block` as one fused CUDA kernel, which keeps every intermediate value in a register."""
        key = (compute_block, kernel, left.points.shape[-1], left.terms, right.terms)
        if key not in self._cuda_kernels:
            input_names, source = generate_entry_source(*key)
            parameters = ", ".join(f"float64 {name}" for name in input_names)
            self._cuda_kernels[key] = self._cupy.ElementwiseKernel(parameters, "float64 entry", source, "probpde_gram")
        left_inputs = [array[..., :, None] for array in self._upload_kernel_inputs(left)]
        right_inputs = [array[..., None, :] for array in self._upload_kernel_inputs(right)]
        return self._cuda_kernels[key](*left_inputs, *right_inputs)

    def _upload_kernel_inputs(self, functionals: Functionals) -> Any:
        """Return the coordinates and then the weights on the device, with shape (dimension + terms, ..., rows)."""
        inputs = np.concatenate([functionals.points, functionals.weights], axis=-1, dtype=float)
        return self.to_device(np.moveaxis(inputs, -1, 0).copy())

    @_translate_memory_error()
    def try_cholesky(self, matrix: Floats) -> Floats | None:
        """Factorise by panels, since CuPy's routine would copy the whole matrix."""
        panels = split_evenly(len(matrix), self.panel_size)
        for index, pivot in enumerate(panels):
            try:
                with self._cupyx.errstate(linalg="raise"):
                    lower = self._cupy.linalg.cholesky(matrix[pivot, pivot])
            except np.linalg.LinAlgError:
                return None
            matrix[pivot, pivot] = lower
            trailing_panels = panels[index + 1 :]
            for row_index, rows in enumerate(trailing_panels):
                matrix[rows, pivot] = self.solve_triangular(lower.T, matrix[rows, pivot].T.copy(), transposed=True).T
                for columns in trailing_panels[: row_index + 1]:
                    matrix[rows, columns] -= matrix[rows, pivot] @ matrix[columns, pivot].T
        return matrix.T

    @_translate_memory_error()
    def solve_triangular(self, upper: Floats, rhs: Floats, *, transposed: bool = False) -> Floats:
        return self._cupyx.scipy.linalg.solve_triangular(upper, rhs, "T" if transposed else "N", overwrite_b=True)


CPU = Device()


@cache
def get_device(name: str) -> Device:
    return Gpu() if name == "gpu" else CPU
