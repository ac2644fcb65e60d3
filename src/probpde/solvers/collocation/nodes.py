"""Node placement: in the interior, on the boundary, and on interfaces, which include periodic boundaries."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
from scipy.spatial import cKDTree

from probpde.model.formulas.interval_arithmetic import compute_bounds
from probpde.model.geometry.cells import BOX_SURFACE, BoundarySamples, Cells
from probpde.model.geometry.domain import Domain
from probpde.model.system import PdeSystem
from probpde.numerics.arrays import Floats, Indices, Mask, Values

# In cell widths: the smallest distance between two nodes on one surface, and between any two nodes.
_MIN_SURFACE_SPACING = 0.68
_MIN_SPACING = 0.45
# Two nodes are on one surface if the cosine between their normals is above this.
_MIN_SURFACE_COSINE = 0.7
# Relative to the domain: the distance from an interface at which each side is evaluated.
_INTERFACE_OFFSET = 1e-13
# A node represents a geometry sample if their normals agree to this cosine, and if, in cell widths, it is within these
# distances of the sample in any direction and along the node's normal.
_MIN_SAMPLE_COSINE = 0.5
_MAX_SAMPLE_DISTANCE = 2.2
_MAX_SAMPLE_DEPTH = 0.4
# Limits on the search for small interfaces: the number of cells, and their width relative to the domain.
_MAX_SEARCH_CELLS = 8000
_MIN_SEARCH_WIDTH = 1e-5


class Grid(Protocol):
    """Cells, and a coordinate system in which they are cubes."""

    @property
    def cells(self) -> Cells: ...

    @property
    def sizes(self) -> Floats:
        """The edge length of each cell in those coordinates."""
        ...

    def to_uniform_coordinates(self, points: Floats) -> Floats:
        """Return `points`, of shape (n, dimension), in those coordinates."""
        ...


@dataclass(frozen=True)
class Nodes:
    interior: Floats
    """Shape (nodes, dimension)."""
    cell_indices: Indices
    """The cell of each interior node."""
    boundary: BoundarySamples
    interfaces: BoundarySamples
    """An interface node's `surface` is the index of its level set, or BOX at the upper end of a periodic range."""
    insets: Floats | None = None
    """From each point of `list_surface_points` to where the equations are imposed near it; NaN where they are not."""


def get_interface_sides(interfaces: BoundarySamples, domain: Domain) -> tuple[Floats, Floats]:
    """Return a point on the near side of each interface node, and one on the far side, where its normal points."""
    # The distance between the sides is an error that no refinement shows, so it is as small as rounding allows.
    distances = _INTERFACE_OFFSET * domain.widths + 16 * np.spacing(np.abs(interfaces.points))
    offsets = interfaces.normals * (np.abs(interfaces.normals) * distances).sum(axis=1, keepdims=True)
    periods = (interfaces.surface_indices == BOX_SURFACE)[:, None] * interfaces.normals * domain.widths
    return interfaces.points - offsets, interfaces.points + offsets - periods


def list_surface_points(nodes: Nodes, domain: Domain) -> BoundarySamples:
    """Return the boundary nodes, then the interfaces' near sides and their far sides, with outward normals."""
    near_points, far_points = get_interface_sides(nodes.interfaces, domain)
    near_sides = replace(nodes.interfaces, points=near_points)
    far_sides = replace(nodes.interfaces, points=far_points, normals=-nodes.interfaces.normals)
    return BoundarySamples.concatenate([nodes.boundary, near_sides, far_sides], domain.dimension)


def with_insets(
    pde_system: PdeSystem, nodes: Nodes, grid: Grid, values: Values, inset: float, is_selected: Mask | bool = True
) -> Nodes:
    """Return `nodes` with the equations also imposed up to `inset` cell widths inside each selected surface point.

    On the surface itself, coefficients such as 1/r may be infinite.
    """
    domain = pde_system.domain
    materials = pde_system.materials
    surface = list_surface_points(nodes, domain)
    widths = grid.cells.widths[surface.cell_indices]
    normal_lengths = np.linalg.norm(surface.normals * widths, axis=1, keepdims=True)
    steps = -inset * widths * surface.normals * widths / normal_lengths
    labels = materials.label_points(surface.points, values)
    uniform_interior = grid.to_uniform_coordinates(nodes.interior)
    for _ in range(8):
        trial_points = np.clip(surface.points + steps, domain.lower, domain.upper)
        is_valid = domain.contains_exactly(trial_points) & (materials.label_points(trial_points, values) == labels)
        # Two rows at almost the same point would make the system almost singular.
        uniform_points = grid.to_uniform_coordinates(trial_points)
        tree = cKDTree(np.vstack([uniform_points, uniform_interior]))
        neighbour_distances = tree.query(uniform_points, k=[2])[0][:, 0]
        is_valid &= neighbour_distances > inset / 2 * grid.sizes[surface.cell_indices]
        if is_valid.all():
            break
        steps[~is_valid] *= 0.65
    return replace(nodes, insets=np.where(np.reshape(is_selected, (-1, 1)), steps, np.nan))


def find_candidate_nodes(pde_system: PdeSystem, cells: Cells, values: Values) -> Nodes:
    """Return the cells' centres, and the points where grid lines through them meet a surface, however close."""
    inside = np.flatnonzero(pde_system.domain.contains_exactly(cells.centres))
    boundary = pde_system.domain.sample_boundary(cells)
    return Nodes(cells.centres[inside], inside, boundary, _find_interface_nodes(pde_system, cells, values))


def place_nodes(pde_system: PdeSystem, grid: Grid, values: Values) -> Nodes:
    """Return the candidate nodes of `grid`, thinned so that no two are too close."""
    domain = pde_system.domain
    nodes = find_candidate_nodes(pde_system, grid.cells, values)
    if not (domain.shapes or pde_system.materials.level_sets):
        return nodes
    surface = BoundarySamples.concatenate([nodes.boundary, nodes.interfaces], domain.dimension)
    points = grid.to_uniform_coordinates(np.vstack([surface.points, nodes.interior]))
    sizes = grid.sizes[np.r_[surface.cell_indices, nodes.cell_indices]]
    normals = np.vstack([surface.normals, np.zeros_like(nodes.interior)])
    # Boundary nodes have priority, then interface nodes; within each, the finest cells and most orthogonal crossings.
    is_interface = np.arange(len(surface)) >= len(nodes.boundary)
    node_types = np.r_[is_interface, np.full(len(nodes.interior), 2)]
    surface_orthogonality = surface.areas * sizes[: len(surface)] ** (1.0 - domain.dimension)
    orthogonality = np.r_[surface_orthogonality.round(9), np.zeros(len(nodes.interior))]
    order = np.lexsort((-orthogonality, sizes, node_types))
    is_selected = np.empty(len(points), dtype=bool)
    is_selected[order] = _thin_points(points[order], sizes[order], normals[order])
    on_boundary, on_interfaces, inside = np.split(is_selected, [len(nodes.boundary), len(surface)])
    return Nodes(
        nodes.interior[inside], nodes.cell_indices[inside], nodes.boundary[on_boundary], nodes.interfaces[on_interfaces]
    )


def _thin_points(points: Floats, sizes: Floats, normals: Floats) -> Mask:
    """Select each point unless an earlier selected one is too close."""
    neighbour_count = min(len(points), 2 + 5 * points.shape[1])
    distances, neighbours = cKDTree(points).query(points, k=np.arange(1, neighbour_count + 1))
    is_same_surface = np.einsum("nd,nkd->nk", normals, normals[neighbours]) > _MIN_SURFACE_COSINE
    spacings = np.where(is_same_surface, _MIN_SURFACE_SPACING, _MIN_SPACING)
    smaller_sizes = np.minimum(sizes[:, None], sizes[neighbours])
    min_distances = spacings * smaller_sizes
    conflicts = (distances < min_distances) & (neighbours < np.arange(len(points))[:, None])
    is_selected = np.zeros(len(points), dtype=bool)
    is_undecided = np.ones(len(points), dtype=bool)
    undecided = np.arange(len(points))
    while len(undecided):
        others = neighbours[undecided]
        is_conflict = conflicts[undecided]
        is_rejected = (is_conflict & is_selected[others]).any(axis=1)
        is_blocked = (is_conflict & is_undecided[others]).any(axis=1)
        is_selected[undecided[~is_rejected & ~is_blocked]] = True
        is_undecided[undecided[is_rejected | ~is_blocked]] = False
        undecided = undecided[is_undecided[undecided]]
    return is_selected


def _find_interface_nodes(pde_system: PdeSystem, cells: Cells, values: Values) -> BoundarySamples:
    domain = pde_system.domain
    materials = pde_system.materials
    periodic_faces = domain.sample_box_faces(cells, periodic=True)
    parts = [replace(periodic_faces, surface_indices=np.full(len(periodic_faces), BOX_SURFACE))]
    parts += [_find_level_set_crossings(pde_system, cells, values, index) for index in range(len(materials.level_sets))]
    interfaces = BoundarySamples.concatenate(parts, domain.dimension)
    near_points, far_points = get_interface_sides(interfaces, domain)
    changes_material = materials.label_points(near_points, values) != materials.label_points(far_points, values)
    is_interface = (interfaces.surface_indices == BOX_SURFACE) | changes_material
    return interfaces[is_interface & domain.contains_exactly(near_points) & domain.contains_exactly(far_points)]


def _find_level_set_crossings(pde_system: PdeSystem, cells: Cells, values: Values, index: int) -> BoundarySamples:
    """Return the zeros of level set `index` on the grid lines through the cells' centres."""
    domain = pde_system.domain
    materials = pde_system.materials

    def is_positive(points: Floats) -> Mask:
        return materials.evaluate_level_set(index, points, values) >= 0

    points, cell_indices, cross_sections = cells.find_crossings(
        is_positive, domain.lower + domain.tolerance, domain.upper - domain.tolerance
    )
    gradients = materials.evaluate_level_set_gradient(index, points, values)
    gradient_norms = np.linalg.norm(gradients, axis=1)
    level_set = materials.evaluate_level_set(index, points, values)
    # A level set may also change sign by a jump, where another one is zero.
    is_zero = np.abs(level_set) < 10 * np.abs(gradients) @ domain.tolerance
    normals = gradients[is_zero] / gradient_norms[is_zero, None]
    areas = np.abs(normals * cross_sections[is_zero]).sum(axis=1)
    distances = level_set[is_zero] / gradient_norms[is_zero]
    projected = points[is_zero] - distances[:, None] * normals
    return BoundarySamples.from_surface(index, projected, normals, areas, cell_indices[is_zero])


class GeometrySamples:
    """Points on every part of the boundary and the interfaces, however small. Each needs a similar node nearby."""

    def __init__(self, pde_system: PdeSystem, values: Values) -> None:
        self._pde_system = pde_system
        self._values = values
        dimension = pde_system.domain.dimension
        cells = pde_system.domain.build_cells(16 if dimension == 1 else 200)
        if pde_system.materials.level_sets:
            cells = cells.subdivide_adaptively(self._score_hidden_interfaces, _MAX_SEARCH_CELLS)
        regions = (pde_system.conditions, *pde_system.integration_boundaries)
        boundary = BoundarySamples.concatenate([region.boundary_samples for region in regions], dimension)
        interfaces = _find_interface_nodes(pde_system, cells, values)
        self._points, self._normals, self._keys = self._describe_surfaces(boundary, interfaces)

    def find_unresolved_cells(self, nodes: Nodes, grid: Grid) -> Indices:
        """Return the cells that contain a sample which none of `nodes` represents."""
        points, normals, keys = self._describe_surfaces(nodes.boundary, nodes.interfaces)
        cell_indices = build_cell_finder(grid)(self._points)
        if not len(points):
            return np.unique(cell_indices)
        tree = cKDTree(grid.to_uniform_coordinates(points))
        distances, nearest = tree.query(
            grid.to_uniform_coordinates(self._points), k=np.arange(1, min(len(points), 14) + 1)
        )
        offsets = self._points[:, None] - points[nearest]
        normal_offsets = np.abs((offsets * normals[nearest]).sum(axis=-1))
        depths = normal_offsets / (np.linalg.norm(offsets, axis=-1) + 1e-300) * distances
        cosines = np.einsum("nd,nkd->nk", self._normals, normals[nearest])
        is_same_surface = (keys[nearest] == self._keys[:, None]) & (cosines > _MIN_SAMPLE_COSINE)
        sizes = grid.sizes[cell_indices, None]
        is_near = (distances < _MAX_SAMPLE_DISTANCE * sizes) & (depths < _MAX_SAMPLE_DEPTH * sizes)
        is_represented = (is_same_surface & is_near).any(axis=1)
        return np.unique(cell_indices[~is_represented])

    def _describe_surfaces(
        self, boundary: BoundarySamples, interfaces: BoundarySamples
    ) -> tuple[Floats, Floats, Indices]:
        """Return the points, their normals, and keys that identify their surface and its conditions."""
        pde_system = self._pde_system
        near_points, far_points = get_interface_sides(interfaces, pde_system.domain)
        near_labels = pde_system.materials.label_points(near_points, self._values)
        far_labels = pde_system.materials.label_points(far_points, self._values)
        is_periodic = interfaces.surface_indices == BOX_SURFACE
        orientations = np.where((near_labels > far_labels) & ~is_periodic, -1, 1)
        interface_keys = -1 - np.where(is_periodic, 0, near_labels + far_labels)
        surface_count = len(pde_system.domain.shapes) + 1
        boundary_keys = (
            (pde_system.conditions.find_condition_indices(boundary) + 1) * surface_count + boundary.surface_indices + 1
        )
        for index, region in enumerate(pde_system.integration_boundaries, start=1):
            boundary_keys += (region.find_condition_indices(boundary) + 1) * (index**3 << 20)
        interface_normals = interfaces.normals * orientations[:, None]
        return (
            np.vstack([boundary.points, interfaces.points]),
            np.vstack([boundary.normals, interface_normals]),
            np.r_[boundary_keys, interface_keys],
        )

    def _score_hidden_interfaces(self, cells: Cells) -> Floats:
        """Return a positive score where several level sets can be zero, or one that has one sign at all corners."""
        domain = self._pde_system.domain
        materials = self._pde_system.materials
        unit_corners = np.array(list(itertools.product((0.0, 1.0), repeat=domain.dimension)))
        corner_offsets = unit_corners * cells.widths[:, None]
        corners = (cells.lower[:, None] + corner_offsets).reshape(-1, domain.dimension)
        scores = np.zeros(len(cells))
        for index, level_set in enumerate(materials.level_sets):
            lower, upper = compute_bounds(
                level_set, {**self._values, **cells.to_intervals(domain.coordinates)}, len(cells)
            )
            may_be_zero = ((lower <= 0) & (upper >= 0))[:, 0]
            signs = np.sign(materials.evaluate_level_set(index, corners, self._values)).reshape(len(cells), -1)
            has_one_sign = np.abs(signs.mean(axis=1)) == 1
            scores += may_be_zero * np.where(has_one_sign, 2, 1)
        relative_widths = (cells.widths / domain.widths).min(axis=1)
        return (scores >= 2) * (relative_widths - _MIN_SEARCH_WIDTH)


def build_cell_finder(grid: Grid) -> Callable[[Floats], Indices]:
    """Return a function that maps points, of shape (n, dimension), to the cells that contain them."""
    tree = cKDTree(grid.to_uniform_coordinates(grid.cells.centres))

    def find_cells(points: Floats) -> Indices:
        distances, nearest = tree.query(
            grid.to_uniform_coordinates(points), k=np.arange(1, min(tree.n, 4) + 1), p=np.inf
        )
        best = (distances / grid.sizes[nearest]).argmin(axis=1)
        return nearest[np.arange(len(nearest)), best]

    return find_cells
