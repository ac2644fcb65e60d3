"""Estimates of the memory that a solve needs, and checks against the available memory.

The coefficients are fitted to `benchmarks/scale.py`.
"""

import contextlib
import math
from pathlib import Path

from probpde.errors import InputError, SolveError

# Smaller requirements are accepted without the cost of querying the operating system.
_MIN_CHECKED_BYTES = 2e8
_CGROUP_ROOT = Path("/sys/fs/cgroup")
# For cgroups v2 and v1: the files of the limit, the usage and the statistics, and the key of the reclaimable cache.
_CGROUP_FILES = (
    ("memory.max", "memory.current", "memory.stat", "inactive_file"),
    ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes", "memory/memory.stat", "total_inactive_file"),
)
# By dimension: the bytes per node for its stencils, and per node and pair of fields for the matrices.
_STENCIL_BYTES = {1: 1500, 2: 2000, 3: 6000}
_MATRIX_BYTES = {1: 600, 2: 1500, 3: 4000}
# By dimension: (factor, power), where the LU factors have about factor · node_count^power entries per node.
_LU_FILL_IN = {1: (40.0, 0.0), 2: (55.0, 0.2), 3: (20.0, 0.5)}
_BYTES_PER_LU_ENTRY = 14
# By dimension: the bytes of the Galerkin engine's matrices, factors and vectors for each entry of a cell's matrix.
_BYTES_PER_CELL_ENTRY = {1: 150, 2: 110, 3: 44}
# An allowance, not fitted, for the mass matrix, a factorisation for each time scale, and the Krylov basis.
_TRANSIENT_FACTOR = 3


def get_available_bytes() -> float:
    """Return the minimum of the bytes left by the machine, the address-space limit and the cgroup limit."""
    import psutil

    available_bytes = [psutil.virtual_memory().available]
    if hasattr(psutil, "RLIMIT_AS"):
        process = psutil.Process()
        address_space_limit = process.rlimit(psutil.RLIMIT_AS)[0]
        if address_space_limit != psutil.RLIM_INFINITY:
            available_bytes.append(address_space_limit - process.memory_info().vms)
    for *file_names, cache_key in _CGROUP_FILES:
        # An unlimited cgroup has the limit "max", which raises ValueError.
        with contextlib.suppress(OSError, ValueError):
            limit, usage, statistics = ((_CGROUP_ROOT / name).read_text().split() for name in file_names)
            cache_bytes = int(statistics[statistics.index(cache_key) + 1])
            available_bytes.append(int(limit[0]) - int(usage[0]) + cache_bytes)
    return float(max(min(available_bytes), 0))


def estimate_stencil_bytes(node_count: float, field_count: int, dimension: int) -> float:
    """Estimate the bytes for one level of the local engine, including those of the iterative solver."""
    return node_count * (_STENCIL_BYTES[dimension] + _MATRIX_BYTES[dimension] * field_count**2)


def estimate_lu_bytes(node_count: float, field_count: int, dimension: int) -> float:
    """Estimate the bytes for the LU factors of one level.

    Coupled fields need more pivoting, so their fill-in grows faster than the size of the matrix implies.
    """
    factor, power = _LU_FILL_IN[dimension]
    return _BYTES_PER_LU_ENTRY * field_count**2.5 * factor * node_count ** (1 + power)


def estimate_global_engine_bytes(row_count: int) -> float:
    """Estimate the bytes for the dense Gram matrix, plus those of its verification solves and the previous level."""
    return 55.0 * row_count**2


def estimate_galerkin_bytes(
    node_count: float, field_count: int, dimension: int, order: int, *, is_transient: bool
) -> float:
    """Estimate the bytes for one level of the Galerkin engine, and for the orders below and above that verify it."""
    cell_count = node_count * math.factorial(dimension) / order**dimension
    cell_entry_count = sum(math.comb(order + step + dimension, dimension) ** 2 for step in (-1, 0, 1))
    entry_bytes = _BYTES_PER_CELL_ENTRY[dimension] * (_TRANSIENT_FACTOR if is_transient else 1)
    return entry_bytes * cell_count * cell_entry_count * field_count**2


def has_available_bytes(required_bytes: float) -> bool:
    return required_bytes < _MIN_CHECKED_BYTES or required_bytes < get_available_bytes()


def require_bytes(required_bytes: float, description: str) -> None:
    """Raise `SolveError` if an intermediate step does not fit in memory. Earlier solutions remain valid."""
    if not has_available_bytes(required_bytes):
        raise SolveError(f"{description} {_describe_shortage(required_bytes)}")


def require_bytes_for_points(required_bytes: float, point_count: int) -> None:
    """Raise `InputError`, before any work is done, if the user's `solver.points` does not fit in memory."""
    if not has_available_bytes(required_bytes):
        raise InputError(
            f"solver.points: solving on {point_count:,} points and checking the answer "
            f"{_describe_shortage(required_bytes)}; "
            "ask for fewer, or remove `points` to refine only as far as the tolerance needs"
        )


def _describe_shortage(required_bytes: float) -> str:
    return (
        f"would need about {required_bytes / 1e9:,.1f} GB of memory, and {get_available_bytes() / 1e9:,.1f} GB is free"
    )
