"""Solutions of diffusion in one coordinate. Their products, and time integrals of those, solve problems in a box."""

from typing import NamedTuple

import numpy as np
from scipy.special import erfcx, ive, kve

# The error of Talbot's method falls like 3.89^-n, and reaches rounding here.
_TALBOT_NODE_COUNT = 24
# Edges of the quadrature panels in the square root of the lag, as fractions of its largest value. They are geometric
# towards zero, where a point close to a source responds, and then uniform, for a passing front or a periodic source.
_PANEL_EDGES = np.r_[0, np.geomspace(1e-8, 0.2, 17), np.linspace(0.2, 1, 9)[1:]]
_PANEL_NODE_COUNT = 8
# exp(−x) is negligible beyond this.
_MAX_DECAY_EXPONENT = 40


def invert_talbot(transform, t):
    """Invert a Laplace transform whose singularities are on the negative real axis, for t > 0.

    The contour is that of Trefethen, Weideman and Schmelzer. The argument of `transform` has one more axis than `t`.
    """
    angles = np.pi * np.arange(1, _TALBOT_NODE_COUNT, 2) / _TALBOT_NODE_COUNT
    scaled_angles = 0.6407 * angles
    nodes = _TALBOT_NODE_COUNT * (0.5017 * angles / np.tan(scaled_angles) - 0.6122 + 0.2645j * angles)
    slopes = 0.5017 * (1 / np.tan(scaled_angles) - scaled_angles / np.sin(scaled_angles) ** 2) + 0.2645j
    return (transform(nodes / t[..., None]) @ (2 * slopes * np.exp(nodes))).imag / t


def integrate_over_lags(compute_response, t):
    """Return the integral of `compute_response(lags)` from 0 to each of `t`. `lags` has shape (nodes, points)."""
    nodes, weights = np.polynomial.legendre.leggauss(_PANEL_NODE_COUNT)
    half_widths = np.diff(_PANEL_EDGES)[:, None] / 2
    roots = (_PANEL_EDGES[:-1, None] + half_widths * (1 + nodes)).ravel()
    return t * ((2 * roots * (half_widths * weights).ravel()) @ compute_response(np.outer(roots**2, t)))


class Slab(NamedTuple):
    """u_t = `diffusivity` u_xx for 0 < x < `length`, with dn(u) = −biot u. A Biot number may be 0 or infinite."""

    length: float
    low_biot: float = 0
    high_biot: float = 0
    diffusivity: float = 1

    @property
    def max_time_constant(self):
        """An upper bound on the time constant of the slowest mode. One of the Biot numbers must be positive."""
        return (self.length**2 / 2 + self.length / max(self.low_biot, self.high_biot)) / self.diffusivity

    def compute_point_response(self, x, t, source):
        """Return the solution that starts from a unit mass at `source`."""

        def compute_numerator(x, q, low, high):
            distance = np.abs(x - source)
            direct = np.exp(-q * distance) + low * high * np.exp(-q * (2 * self.length - distance))
            reflected = low * np.exp(-q * (x + source)) + high * np.exp(-q * (2 * self.length - x - source))
            return (direct + reflected) / (2 * q)

        return self._invert_transform(compute_numerator, x, t)

    def compute_interval_response(self, x, t, start, stop):
        """Return the solution that starts from 1 between `start` and `stop`, and 0 elsewhere."""

        def compute_numerator(x, q, low, high):
            def compute_antiderivative(source):
                distance = np.abs(x - source)
                direct = -np.expm1(-q * distance) * (1 + low * high * np.exp(-q * (2 * self.length - distance)))
                reflected = high * np.exp(-q * (2 * self.length - x - source)) - low * np.exp(-q * (x + source))
                return np.sign(source - x) * direct + reflected

            return (compute_antiderivative(stop) - compute_antiderivative(start)) / (2 * q**2)

        return self._invert_transform(compute_numerator, x, t)

    def compute_uniform_response(self, x, t):
        return self.compute_interval_response(x, t, 0, self.length)

    def compute_boundary_response(self, x, t):
        """Return the response to u = delta(t) at x = `length`, where the Biot number must be infinite."""

        def compute_numerator(x, q, low, _):
            return self.diffusivity * (np.exp(-q * (self.length - x)) + low * np.exp(-q * (self.length + x)))

        return self._invert_transform(compute_numerator, x, t)

    def _invert_transform(self, compute_numerator, x, t):
        """`compute_numerator` takes x, √s and the reflection coefficients of the two ends."""

        def compute_transform(s):
            q = np.sqrt(s)
            low, high = (-1 if np.isinf(biot) else (q - biot) / (q + biot) for biot in (self.low_biot, self.high_biot))
            return compute_numerator(x[..., None], q, low, high) / (1 - low * high * np.exp(-2 * q * self.length))

        return invert_talbot(compute_transform, self.diffusivity * t)


def compute_advected_response(x, t, source, peclet):
    """Return the solution of u_t + `peclet` u_x = u_xx from a unit mass at `source`, with u(0) = 0 and u_x(1) = 0.

    The images that are left out are of relative size exp(−`peclet`).
    """

    def compute_image(distance):
        exponent = peclet * (x - source) / 2 - peclet**2 * t / 4 - distance**2 / (4 * t)
        return np.exp(exponent) / np.sqrt(4 * np.pi * t)

    def compute_outflow_image(distance):
        loss = peclet * np.sqrt(np.pi * t) * erfcx((distance + peclet * t) / np.sqrt(4 * t))
        return compute_image(distance) * (1 - loss)

    outflow_images = (a * b * compute_outflow_image(2 - a * x - b * source) for a in (1, -1) for b in (1, -1))
    return compute_image(x - source) - compute_image(x + source) + sum(outflow_images)


def compute_well_response(r, t, well_radius):
    """Return the solution of u_t = u_rr + u_r/r outside a cylinder, on which −u_r = delta(t)."""

    def compute_transform(s):
        q, radii = np.broadcast_arrays(np.sqrt(s), r[..., None])
        is_reached = q.real * (radii - well_radius) < _MAX_DECAY_EXPONENT
        values = np.zeros_like(q)
        q, radii = q[is_reached], radii[is_reached]
        values[is_reached] = kve(0, q * radii) / (q * kve(1, q * well_radius)) * np.exp(-q * (radii - well_radius))
        return values

    return invert_talbot(compute_transform, t)


class CompositeBall(NamedTuple):
    """A disc or ball that cools from 1, with dn(u) = −`biot` u. The core's properties are relative to the shell's."""

    dimension: int
    radius: float
    biot: float
    core_fraction: float = 0.5  # of the radius
    core_conductivity: float = 1
    core_capacity: float = 1

    def compute_uniform_response(self, r, t):
        return invert_talbot(lambda s: (1 - self._compute_transfer(r[:, None], s)) / s, t)

    def _compute_transfer(self, r, s):
        """Return the transform of the response to an impulse in the ambient value."""
        order = self.dimension / 2 - 1
        core_radius = self.core_fraction * self.radius
        q = np.sqrt(s)
        core_q = q * np.sqrt(self.core_capacity / self.core_conductivity)

        def compute_growing_mode(q, r, reference_radius):
            """Return the value and the derivative of I(q r)/r^order, divided by exp(q `reference_radius`)."""
            scale = np.exp(q.real * r - q * reference_radius) / r**order
            return scale * np.array([ive(order, q * r), q * ive(order + 1, q * r)])

        def compute_decaying_mode(r):
            scale = np.exp(q * (core_radius - r)) / r**order
            return scale * np.array([kve(order, q * r), -q * kve(order + 1, q * r)])

        core_value, core_slope = compute_growing_mode(core_q, core_radius, core_radius)
        admittance = self.core_conductivity * core_slope / core_value
        growing, decaying = compute_growing_mode(q, core_radius, self.radius), compute_decaying_mode(core_radius)
        reflection = (growing[1] - admittance * growing[0]) / (admittance * decaying[0] - decaying[1])

        def compute_shell_mode(r):
            return compute_growing_mode(q, r, self.radius) + reflection * compute_decaying_mode(r)

        surface_value, surface_slope = compute_shell_mode(self.radius)
        core_factor = compute_growing_mode(core_q, np.minimum(r, core_radius), core_radius)[0] / core_value
        shell_factor = compute_shell_mode(np.maximum(r, core_radius))[0]
        return core_factor * shell_factor / (surface_value + surface_slope / self.biot)
