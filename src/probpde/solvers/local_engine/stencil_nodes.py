"""The nodes of the RBF-FD stencils, and the unknowns that each one carries.

Each node has the fields' values. A node on a boundary or interface also has a normal derivative for each condition
there, and the PDE is collocated just inside it as well. That keeps Neumann conditions stable without ghost nodes.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from probpde.model.pde.time_dependence import SHIFT
from probpde.model.system import PdeSystem
from probpde.numerics.arrays import Floats, Indices, Mask, Values
from probpde.solvers.collocation.nodes import Nodes, list_surface_points
from probpde.solvers.collocation.rows import count_interface_conditions
from probpde.solvers.local_engine.cell_tree import CellTree


@dataclass(frozen=True)
class StencilNodes:
    """The boundary nodes, the interfaces' near sides, their far sides, and the interior nodes, in that order."""

    points: Floats
    grid_points: Floats
    """The points in the tree's grid coordinates."""
    grid_normals: Floats
    """Unit outward normals in grid coordinates; zero at interior nodes."""
    is_on_surface: Mask
    cell: Indices
    cell_sizes: Floats
    condition_counts: Indices
    """The number of boundary or interface conditions that each node takes."""

    @classmethod
    def from_nodes(cls, pde_system: PdeSystem, tree: CellTree, nodes: Nodes, values: Values) -> StencilNodes:
        interface_counts = count_interface_conditions(pde_system, nodes)
        surface_nodes = list_surface_points(nodes, pde_system.domain)
        is_downstream = _is_near_side_downstream(pde_system, nodes, values)
        near_side_counts = interface_counts // 2 + (interface_counts % 2) * is_downstream
        condition_counts = np.r_[
            pde_system.conditions.count_equations(nodes.boundary),
            near_side_counts,
            interface_counts - near_side_counts,
            np.zeros_like(nodes.cell_indices),
        ]
        points = np.vstack([surface_nodes.points, nodes.interior])
        normals = np.vstack([surface_nodes.normals, np.zeros_like(nodes.interior)])
        cell = np.r_[surface_nodes.cell_indices, nodes.cell_indices]
        grid_normals = normals * tree.cells.widths[cell]
        grid_normals /= np.linalg.norm(grid_normals, axis=1, keepdims=True) + 1e-300
        is_on_surface = np.asarray(normals.any(axis=1))
        return cls(
            points,
            tree.to_uniform_coordinates(points),
            grid_normals,
            is_on_surface,
            cell,
            tree.sizes[cell],
            condition_counts,
        )

    def __len__(self) -> int:
        return len(self.points)


class FieldUnknowns(NamedTuple):
    """The unknowns of one field. Both arrays have shape (unknowns,)."""

    node: Indices
    derivative_order: Indices
    """The order of the normal derivative; 0 for a value."""


def list_field_unknowns(pde_system: PdeSystem, condition_counts: Indices) -> list[FieldUnknowns]:
    """Return the unknowns of each field: a value at every node, then one normal derivative for each condition.

    Derivatives are assigned first to the fields of highest order.
    """
    field_count = len(pde_system.fields)
    terms = [term for form in pde_system.equations for term in form.terms]
    priorities = []
    for field_index in range(field_count):
        max_order = max((sum(term.orders) for term in terms if term.field == field_index), default=0)
        priorities += [(order / max_order, field_index, order) for order in range(1, max_order + 1)]
    priorities.sort()
    field_unknowns = []
    for field_index in range(field_count):
        node_groups: list[Indices] = [np.arange(len(condition_counts))]
        orders = [0]
        for rank, (_, owner, order) in enumerate(priorities):
            if owner == field_index:
                node_groups.append(np.flatnonzero(condition_counts > rank))
                orders.append(order)
        derivative_orders = np.repeat(orders, [len(group) for group in node_groups])
        field_unknowns.append(FieldUnknowns(np.concatenate(node_groups), derivative_orders))
    return field_unknowns


def _is_near_side_downstream(pde_system: PdeSystem, nodes: Nodes, values: Values) -> Mask:
    """With an odd number of conditions across an interface, the side that the flow enters must take the odd one."""
    form = pde_system.equations[0]
    interfaces = nodes.interfaces
    if pde_system.time is None or not len(interfaces) or form.order % 2 == 0:
        return np.zeros(len(interfaces), dtype=bool)
    inputs = next(iter(pde_system.iterate_snapshots(values)))
    initial_function = pde_system.time.build_initial_function(values)
    spatial_part = form.linearise_about_function(initial_function, interfaces.points, {**inputs, SHIFT: 0.0})[0]
    # With a very large shift the time derivative dominates, which gives the sign of its coefficient.
    temporal_part = form.linearise_about_function(initial_function, interfaces.points, {**inputs, SHIFT: 1e30})[0]
    normal_speeds = sum(
        weights * np.prod(interfaces.normals**term.orders, axis=1) * (sum(term.orders) == form.order)
        for term, weights in zip(spatial_part.terms, spatial_part.weights.T, strict=True)
    )
    return np.asarray((-1) ** (form.order // 2) * normal_speeds * temporal_part.weights[:, 0] < 0)
