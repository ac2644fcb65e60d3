"""Anisotropic refinement: flat cells along a patch, and long thin cells along a crease.

Bisection refines in every direction, so its cells multiply with each halving of a layer's thickness. A layer is added
instead where the finer solve's correction varies across a feature and not along it. Bisecting flat cells would spoil
their angles, so each level bisects a *core* mesh without layers, and then cuts the layers again.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import scipy.sparse

from probpde.numerics.arrays import Floats, Indices, Mask
from probpde.solvers.galerkin.marking import refine_mesh
from probpde.solvers.galerkin.mesh import Mesh, get_vertex_pairs
from probpde.solvers.galerkin.surface_features import SurfaceFeatures


class _LayerRule(NamedTuple):
    min_fraction: float
    """The cells that touch the qualifying features must together have this fraction of the error."""
    min_anisotropy: float
    """At least this fraction of their error must be across the feature."""
    thickness_ratio: float


# For creases and for patches. The finer solve misses most of the error at a crease, so a smaller fraction counts.
_RULES = (_LayerRule(0.2, 0.75, 0.2), _LayerRule(0.3, 0.9, 0.35))
# The cells that touch a feature must have this many times their share of the error, or else this fraction of it.
_MIN_CONCENTRATION = 1.5
_DOMINANT_FRACTION = 0.6
# In 2-D a feature gets two layers at once above this. In 3-D that would multiply its cells by twelve.
_MIN_DOUBLE_ANISOTROPY = 0.96


@dataclass(frozen=True, eq=False)
class LayeredMesh:
    """A mesh with the recipe that made it.

    Attributes:
        mesh: `core` with the layers.
        core: A mesh without them.
        layer_counts: The number of layers at each crease, and at each patch. It is empty before any are added.
    """

    mesh: Mesh
    core: Mesh
    layer_counts: tuple[Indices, ...] = ()

    def refine(self, features: SurfaceFeatures, cell_errors: Floats, edge_errors: Floats, order: int) -> LayeredMesh:
        """Return the next level's mesh, with more layers where they pay, and bisected for the rest of the error.

        Args:
            features: Those of the base mesh.
            cell_errors: Each cell's fraction of the error.
            edge_errors: The size of the finer solve's correction along each edge, with shape (cells, edges of a cell).
            order: That of the elements.
        """
        added_counts, remaining_errors = select_layers(self.mesh, features, cell_errors, edge_errors)
        counts = tuple(map(np.add, self.layer_counts, added_counts, strict=True)) if self.layer_counts else added_counts
        ancestors, _ = self.core.find_descendants(self.mesh.roots, self.mesh.root_corners.mean(axis=1))
        core_errors = np.bincount(ancestors, remaining_errors, len(self.core))
        error_fraction = (remaining_errors.sum() + 1e-300) / (cell_errors.sum() + 1e-300)
        mesh = core = refine_mesh(self.core, core_errors, order, error_fraction)
        for membership, feature_counts, rule in zip(features.memberships, counts, _RULES, strict=True):
            for depth in range(feature_counts.max(initial=0)):
                mesh = _cut_layer(mesh, features, membership @ (feature_counts > depth), rule.thickness_ratio)
        return LayeredMesh(mesh, core, counts)


def select_layers(
    mesh: Mesh, features: SurfaceFeatures, cell_errors: Floats, edge_errors: Floats
) -> tuple[tuple[Indices, ...], Floats]:
    """Return the layers to add at each crease and at each patch, and the error that would remain in each cell."""
    vertex_entities = features.find_vertex_entities(mesh)
    all_counts = []
    for membership, rule in zip(features.memberships, _RULES, strict=True):
        counts = _count_layers(membership, vertex_entities, cell_errors, edge_errors, rule)
        is_on_feature = (membership @ (counts > 0))[vertex_entities]
        if mesh.dimension == 1 or cell_errors[is_on_feature.any(axis=1)].sum() < rule.min_fraction:
            counts[:] = 0
        else:
            cell_errors = cell_errors * (1 - _compute_anisotropies(is_on_feature, edge_errors))
        all_counts.append(counts)
    return tuple(all_counts), cell_errors


def _count_layers(
    membership: scipy.sparse.csr_array,
    vertex_entities: Indices,
    cell_errors: Floats,
    edge_errors: Floats,
    rule: _LayerRule,
) -> Indices:
    corner_membership = membership[vertex_entities.ravel()].tocsc()
    counts = np.zeros(membership.shape[1], dtype=int)
    is_planar = vertex_entities.shape[1] == 3
    for feature, corners in enumerate(np.split(corner_membership.indices, corner_membership.indptr[1:])[:-1]):
        corner_cells, corner_indices = np.divmod(corners, vertex_entities.shape[1])
        cells, rows = np.unique(corner_cells, return_inverse=True)
        fraction = cell_errors[cells].sum()
        if fraction <= min(_MIN_CONCENTRATION * len(cells) / len(cell_errors), _DOMINANT_FRACTION):
            continue
        is_on_feature = np.zeros((len(cells), vertex_entities.shape[1]), dtype=bool)
        is_on_feature[rows, corner_indices] = True
        anisotropy = cell_errors[cells] @ _compute_anisotropies(is_on_feature, edge_errors[cells]) / fraction
        counts[feature] = int(anisotropy > rule.min_anisotropy) + int(is_planar and anisotropy > _MIN_DOUBLE_ANISOTROPY)
    return counts


def _compute_anisotropies(is_on_feature: Mask, edge_errors: Floats) -> Floats:
    """Return the fraction of each cell's error that is only on the edges that lead away from the feature."""
    is_crossing = is_on_feature[:, get_vertex_pairs(is_on_feature.shape[1] - 1)].sum(axis=2) == 1
    crossing_errors = (edge_errors * is_crossing).max(axis=1)
    parallel_errors = (edge_errors * ~is_crossing).max(axis=1)
    return np.maximum(crossing_errors - parallel_errors, 0) / (crossing_errors + 1e-300)


def _cut_layer(mesh: Mesh, features: SurfaceFeatures, is_in_feature: Mask, thickness_ratio: float) -> Mesh:
    """Split each edge that leads away from the entities that are `is_in_feature`."""
    pairs = get_vertex_pairs(mesh.dimension)
    # An edge that leaves the feature and returns to it needs a layer at both ends.
    is_end = is_in_feature[features.find_vertex_entities(mesh)][:, pairs]
    mesh = mesh.split_edges((is_end.all(axis=2) & ~is_in_feature[features.find_edge_entities(mesh)]) / 2)
    is_end = is_in_feature[features.find_vertex_entities(mesh)][:, pairs]
    starts_on_feature = is_end[..., 0]
    fractions = np.where(starts_on_feature, thickness_ratio, 1 - thickness_ratio)
    is_leaving = is_end.sum(axis=2) == 1
    return mesh.split_edges(is_leaving * fractions)
