"""The references of the parts study satisfy the problems that probpde loads, by finite differences."""

import itertools
import os
import re
import sys
from dataclasses import replace

import calibration
import harness
import numpy as np
import pytest

import probpde
from probpde.model.formulas.forms import bind_coordinates, bind_normals

# As fractions of each axis. Truncation and rounding errors balance at a different step at each point.
STEPS = (3e-4, 5e-3, 1e-5, 3e-2)
MAX_RESIDUAL = 1e-3
STENCILS = ({0: 1}, {-1: -0.5, 1: 0.5}, {-1: 1, 0: -2, 1: 1})


def draw_part(seed):
    draw, *arguments = calibration.PART_FAMILIES[calibration.get_family(seed, "parts")]
    return draw(np.random.default_rng(seed), *arguments)


class ReferenceChecker:
    """Computes the relative residuals of a part's reference."""

    def __init__(self, part, point_count=2):
        self.part = part
        self.system = probpde.Problem(**self.part.problem_arguments)._inverse_problem.systems[0]
        self.domain = self.system.domain
        self.dimension = self.domain.space.dimension
        values = self.part.compute_solution(self.part.points[:20])
        self.field_sds = values.std(axis=1)
        # Far from a source the solution is zero, which satisfies any equation.
        self.points = self.part.points[np.argsort(-np.abs(values[0] - np.median(values[0])))[:point_count]]

    def get_scales(self, points):
        return np.where(self.domain.logarithmic, points, self.domain.widths)

    def pad_with_time(self, vectors):
        return np.pad(vectors, [(0, 0), (0, self.domain.dimension - self.dimension)])

    def compute_derivatives(self, terms, points, steps):
        """Return each term at `points` by central differences."""
        stencils = []
        for term in terms:
            orders = np.pad(term.orders, (0, points.shape[1] - len(term.orders)))
            stencils.append({
                offsets: np.prod([STENCILS[n][offset] for n, offset in zip(orders, offsets, strict=True)])
                / np.prod(steps**orders, axis=1)
                for offsets in itertools.product(*(STENCILS[n] for n in orders))
            })  # fmt: skip
        offsets = sorted(set().union(*stencils))
        values = self.part.compute_solution(np.vstack([points + steps * offset for offset in offsets]))
        values = dict(zip(offsets, np.split(values, len(offsets), axis=1), strict=True))
        return np.array(
            [
                sum(weight * values[offset][term.field] for offset, weight in stencil.items())
                for term, stencil in zip(terms, stencils, strict=True)
            ]
        )

    def compute_limits(self, terms, points, directions, step):
        """Return the one-sided limits of the terms at `points`, from the side to which `directions` point."""
        steps = step * self.get_scales(points)
        near, far = (self.compute_derivatives(terms, points + depth * steps * directions, steps) for depth in (2, 4))
        return 2 * near - far

    def evaluate_form(self, form, points, term_values, normals=None):
        """Return the residual and its derivative with respect to each term."""
        inputs = bind_coordinates(self.domain.coordinates, points)
        if normals is not None:
            inputs |= bind_normals(self.domain.space.coordinates, normals)
        term_inputs = dict(zip(form.term_names, term_values, strict=True))
        residual, *weights = form.formula.evaluate_columns(inputs | term_inputs, (len(points),)).T
        return residual, np.array(weights)

    def compute_relative_residuals(self, form, points, term_values, normals=None):
        residual, weights = self.evaluate_form(form, points, term_values, normals)
        length = self.get_scales(points)[:, : self.dimension].max(axis=1)
        # The fields' offsets must not count. The floor is for terms that are all zero.
        magnitudes = [
            any(term.orders) * np.abs(values)
            + self.field_sds[term.field]
            / (10 * length) ** sum(term.orders[: self.dimension])
            * (not any(term.orders[self.dimension :]))
            for term, values in zip(form.terms, term_values, strict=True)
        ]
        return np.abs(residual) / np.sum(np.abs(weights) * magnitudes, axis=0)

    def check_equations(self, step):
        steps = step * self.get_scales(self.points)
        for form in self.system.equations:
            yield self.compute_relative_residuals(
                form, self.points, self.compute_derivatives(form.terms, self.points, steps)
            )

    def check_boundary_conditions(self, step):
        conditions = self.system.conditions
        samples = self.domain.space.sample_boundary(self.domain.space.build_cells(30**self.dimension))
        condition_indices = conditions.find_condition_indices(samples)
        for index, condition in enumerate(conditions.on_boundary):
            rows = np.random.default_rng(0).choice(np.flatnonzero(condition_indices == index), len(self.points))
            points = np.column_stack([samples.points[rows], self.points[:, self.dimension :]])
            normals = samples.normals[rows]
            for form in condition.forms:
                term_values = self.compute_limits(form.terms, points, -self.pad_with_time(normals), step)
                yield self.compute_relative_residuals(form, points, term_values, normals)

    def check_initial_conditions(self, step):
        if self.system.time:
            points = self.points.copy()
            points[:, -1] = step**2 * self.domain.widths[-1]
            (form,) = self.system.time.initial_forms
            yield self.compute_relative_residuals(form, points, self.part.compute_solution(points))

    def compute_conductivity(self, points):
        """Return the coefficients of the second derivatives, with shape (points, dimension, dimension)."""
        (form,) = self.system.equations
        _, weights = self.evaluate_form(form, points, np.zeros(len(form.terms)))
        tensor = np.zeros((len(points), self.dimension, self.dimension))
        for term, weight in zip(form.terms, weights, strict=True):
            if sum(term.orders) == 2:
                row, column = np.repeat(np.arange(len(term.orders)), term.orders)
                tensor[:, row, column] = weight
        return (tensor + tensor.transpose(0, 2, 1)) / 2 * np.sign(tensor[:, :1, :1])

    def check_interfaces(self, step):
        materials = (self.system.spatial_system or self.system).materials
        for index in range(len(materials.level_sets)):
            positions = self.points[:, : self.dimension]
            for _ in range(30):
                gradients = materials.evaluate_level_set_gradient(index, positions, {})
                norms = np.linalg.norm(gradients, axis=1, keepdims=True)
                positions = (
                    positions - materials.evaluate_level_set(index, positions, {})[:, None] * gradients / norms**2
                )
            points = np.column_stack([positions, self.points[:, self.dimension :]])
            normals = gradients / norms
            term = self.system.equations[0].terms[0]
            terms = [term._replace(orders=orders) for orders in np.eye(self.dimension + 1, dtype=int)[:, 1:]]
            values, fluxes = [], []
            for directions in (self.pad_with_time(normals), -self.pad_with_time(normals)):
                value, *gradient = self.compute_limits(terms, points, directions, step)
                conductivity = self.compute_conductivity(points + 1e-6 * self.get_scales(points) * directions)
                values.append(value)
                fluxes.append(np.einsum("pi,pij,jp->p", normals, conductivity, gradient))
            yield np.abs(values[0] - values[1]) / self.field_sds[0]
            yield np.abs(fluxes[0] / fluxes[1] - 1)

    def check_point_source(self, step):
        """Compare the reference near a source with the fundamental solution."""
        (equation, *_), definitions = (self.part.problem_arguments[key] for key in ("equations", "define"))
        if "delta" not in equation:
            return
        location = [float(text) for text in re.findall(r"[xyz] - \((.*?)\)", equation)]
        strength = definitions["strength"] if "strength" in definitions else -definitions["Q"]
        point = np.append(location, self.points[0, self.dimension :])
        (conductivity,) = self.compute_conductivity(point[None])
        if "delta(t)" in equation:
            point[-1] = step**2 * self.domain.widths[-1]
            expected = strength / np.sqrt(np.linalg.det(4 * np.pi * point[-1] * conductivity))
            yield np.abs(self.part.compute_solution(point[None])[0] / expected - 1)
            return
        offset = step * self.domain.widths * (np.arange(len(point)) == 1)
        near, far = self.part.compute_solution(point + np.outer([1, 2], offset))[0]
        distance = offset[1] * np.sqrt(np.linalg.inv(conductivity)[1, 1])
        difference = 2 * np.log(2) if self.dimension == 2 else 1 / (2 * distance)
        expected = strength * difference / (4 * np.pi * np.sqrt(np.linalg.det(conductivity)))
        yield np.abs([(near - far) / expected - 1])

    def compute_residuals(self):
        """Return the largest relative residual of each check. Each point takes the best of the steps tried."""
        residuals = {}
        for check in (
            self.check_equations,
            self.check_boundary_conditions,
            self.check_initial_conditions,
            self.check_interfaces,
            self.check_point_source,
        ):
            smallest = np.inf
            for step in STEPS:
                with np.errstate(all="ignore"):
                    smallest = np.fmin(smallest, np.concatenate([[0], *check(step)]))
                if smallest.max() < MAX_RESIDUAL:
                    break
            residuals[check.__name__] = smallest.max()
        return residuals


@pytest.mark.parametrize("seed", range(len(calibration.PART_FAMILIES)), ids=list(calibration.PART_FAMILIES))
def test_reference_satisfies_its_problem(seed):
    residuals = ReferenceChecker(draw_part(seed)).compute_residuals()
    assert all(residual < MAX_RESIDUAL for residual in residuals.values()), residuals


@pytest.mark.parametrize(
    ("family", "definition", "check"),
    [
        ("quenched-brick", "capacity", "check_equations"),
        ("quenched-brick", "rise", "check_initial_conditions"),
        ("coated-plate", "rise", "check_boundary_conditions"),
        ("spill-2d", "strength", "check_point_source"),
    ],
)
def test_checker_detects_mismatched_problem(family, definition, check):
    part = draw_part(calibration.FAMILY_CYCLES["parts"].index(family))
    part.problem_arguments["define"][definition] *= 1.05
    assert ReferenceChecker(part).compute_residuals()[check] > MAX_RESIDUAL


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning")
def test_cpu_timeout_returns_result_or_names_failure():
    assert harness.run_with_cpu_timeout(lambda: 42, 5) == 42
    with pytest.raises(TimeoutError, match=r"0\.05 CPU s"):
        harness.run_with_cpu_timeout(lambda: sum(itertools.count()), 0.05)
    with pytest.raises(ChildProcessError, match="exit code 7"):
        harness.run_with_cpu_timeout(lambda: os._exit(7), 5)


def test_parts_report_applies_each_target(capsys):
    results = [calibration.CaseResult(seed, "edge", 3, verified=seed > 2, seconds=4, z=0.3) for seed in range(100)]
    assert calibration.print_report(results, "parts")
    for changes in ({"z": 3.1}, {"verified": False}):
        assert not calibration.print_report([*results[:-1], replace(results[-1], **changes)], "parts")
    for changes in ({"z": 0.15}, {"seconds": 6}):
        assert not calibration.print_report([replace(result, **changes) for result in results], "parts")
    assert capsys.readouterr().out.count("FAIL") == 4
