"""Write the synthetic measurements of the bundled examples. None of them comes from probpde's own solver."""

import re
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
import scipy.sparse
import skfem
from scipy.integrate import odeint
from scipy.optimize import brentq
from scipy.special import erfc, erfcx, exp1
from skfem.helpers import dot, grad

EXAMPLES_DIRECTORY = Path(__file__).parents[1] / "src" / "probpde" / "examples"


def add_noise(rng, values, sd, *, decimals):
    return (values + rng.normal(0, sd, len(values))).round(decimals)


def build_grid(inner_axis, outer_axis):
    """Return the two columns of all pairs, in which `inner_axis` varies fastest."""
    inner, outer = np.meshgrid(inner_axis, outer_axis)
    return inner.ravel(), outer.ravel()


def simulate_fin(rng):
    h = 25
    k = 110
    base_temperature = 95
    air_temperature = 21
    diameter = 0.01
    length = 0.3
    x = np.linspace(0.02, 0.295, 12)
    rate = np.sqrt(4 * h / (k * diameter))

    def compute_profile(x):
        return np.cosh(rate * (length - x)) + h / (rate * k) * np.sinh(rate * (length - x))

    temperature = air_temperature + (base_temperature - air_temperature) * compute_profile(x) / compute_profile(0)
    return {"x": x.round(3), "T": add_noise(rng, temperature, 0.3, decimals=2)}


def simulate_aquifer(rng):
    mesh = skfem.MeshQuad.init_tensor(np.linspace(0, 3000, 61), np.linspace(0, 2000, 41))
    basis = skfem.Basis(mesh, skfem.ElementQuad2())
    flow = skfem.BilinearForm(lambda u, v, w: 250 * np.exp(0.8 * (w.x[1] / 2000 - 0.5)) * dot(grad(u), grad(v)))
    recharge = skfem.LinearForm(
        lambda v, w: (4e-4 + 2e-3 * np.exp(-((w.x[0] - 1900) ** 2 + (w.x[1] - 700) ** 2) / 500**2)) * v
    )
    river_dofs = basis.get_dofs(lambda x: (x[0] == 0) | (x[0] == 3000))
    river_heads = 20 - 2 * basis.doflocs[0] / 3000
    head = skfem.solve(*skfem.condense(flow.assemble(basis), recharge.assemble(basis), x=river_heads, D=river_dofs))
    wells = rng.uniform([150, 100], [2850, 1900], (16, 2)).round()
    well_heads = basis.probes(wells.T) @ head
    return {"x": wells[:, 0], "y": wells[:, 1], "head": add_noise(rng, well_heads, 0.02, decimals=3)}


def simulate_wall(rng):
    x = np.linspace(0, 0.3, 13)
    resistance = 1 / 8 + np.minimum(x, 0.21) / 0.8 + np.maximum(x - 0.21, 0) / 0.04
    temperature = 20 - 25 * resistance / (resistance[-1] + 1 / 25)
    return {"x": x, "T": add_noise(rng, temperature, 0.1, decimals=2)}


def simulate_poisson(rng):
    x = np.array([0.2, 0.4, 0.7])
    u = np.sin(2 * np.pi * x) / (2 * np.pi) ** 2
    return {"x": x, "u": add_noise(rng, u, 0.001, decimals=5)}


def simulate_ignition(rng):
    x = np.linspace(0.1, 0.9, 9)
    c = brentq(lambda c: c - np.sqrt(2 * 3) * np.cosh(c / 4), 4.8, 20)
    u = -2 * np.log(np.cosh((x - 0.5) * c / 2) / np.cosh(c / 4))
    return {"x": x, "u": add_noise(rng, u, 0.03, decimals=3)}


def simulate_pumping(rng):
    """Theis's solution, superposed over the rate changes in the example's rates.csv."""
    transmissivity = 310
    storativity = 3e-4
    change_times, rates = np.loadtxt(EXAMPLES_DIRECTORY / "pumping" / "rates.csv", delimiter=",", skiprows=1).T
    lags = np.array([1, 2, 4, 7, 12, 20, 35, 60, 90, 120, 180, 240, 360])
    end_times = np.r_[change_times[1:], 720]
    times = np.unique(np.minimum(change_times[:, None] + lags, end_times[:, None]))
    minutes, r = build_grid(times, [25, 70])
    days = np.maximum(minutes - change_times[:, None], 1e-9) / 1440
    well_function = exp1(r**2 * storativity / (4 * transmissivity * days))
    drawdown = np.diff(rates, prepend=0) @ well_function / (4 * np.pi * transmissivity)
    return {"r": r, "minutes": minutes, "s": add_noise(rng, drawdown, 0.005, decimals=3)}


def simulate_column(rng):
    """The difference of two of Ogata and Banks's fronts."""
    v = 2.6
    dispersion = 0.9
    t, x = build_grid(np.arange(0.5, 16.1, 0.5), [10, 25])

    def compute_front(t):
        width = np.sqrt(4 * dispersion * np.maximum(t, 1e-9))
        distance = (x - v * t) / width
        image_distance = (x + v * t) / width
        return np.where(t > 0, erfc(distance) + np.exp(-(distance**2)) * erfcx(np.abs(image_distance)), 0) / 2

    concentration = compute_front(t) - compute_front(t - 1.5)
    return {"x": x, "t": t, "c": add_noise(rng, concentration, 0.01, decimals=3)}


def simulate_soil(rng):
    """Damped waves in a half-space: the daily cycle, its second harmonic, and a slower weather cycle."""
    kappa = 6e-7
    seconds = np.arange(0, 4 * 86400 + 1, 900)
    timestamps = [datetime(2024, 5, 13) + timedelta(seconds=elapsed) for elapsed in seconds.tolist()]
    columns = {"time": [f"{timestamp:%d/%m/%Y %H:%M}" for timestamp in timestamps]}
    for centimetres in (5, 10, 20, 30):
        depth = centimetres / 100
        temperature = 15 - 0.04 * centimetres
        for days, amplitude, phase in [(1, 7, 3.5), (0.5, 1.5, 0.6), (5.3, 3, 2.5)]:
            frequency = 2 * np.pi / (days * 86400)
            lag = depth * np.sqrt(frequency / (2 * kappa))
            temperature = temperature + amplitude * np.exp(-lag) * np.cos(frequency * seconds - phase - lag)
        noise = 0.05 if centimetres in (10, 20) else 0.005
        columns[f"T{centimetres}"] = add_noise(rng, temperature, noise, decimals=2)
    return columns


def simulate_flash(rng):
    """The series for the back face of a slab that loses heat from both faces."""
    alpha = 9.5
    biot = 0.12
    rise = 2.4
    thickness = 2
    t = np.arange(1, 101) * 0.004

    def compute_characteristic(b):
        return (b**2 - biot**2) * np.sin(b) - 2 * b * biot * np.cos(b)

    b = np.array([brentq(compute_characteristic, n * np.pi + 1e-9, (n + 1) * np.pi) for n in range(60)])
    weights = 2 * b * (b * np.cos(b) + biot * np.sin(b)) / (b**2 + biot**2 + 2 * biot)
    temperature = rise * np.exp(-np.outer(alpha * t / thickness**2, b**2)) @ weights
    return {"t": t, "T": add_noise(rng, temperature, 0.02, decimals=3)}


def simulate_bath(rng):
    """Crank's series for spheres in a bath of limited volume."""
    diffusivity = 0.004
    alpha = 4 / 2.5
    radius = 1.5
    t = np.r_[1, 2, 4, 6, 8, np.arange(10, 121, 5)]

    def compute_characteristic(q):
        return (3 + alpha * q**2) * np.sin(q) - 3 * q * np.cos(q)

    roots = np.array([brentq(compute_characteristic, n * np.pi, (n + 0.5) * np.pi) for n in range(1, 200)])
    weights = 6 * alpha * (alpha + 1) / (9 + 9 * alpha + (alpha * roots) ** 2)
    uptake = (1 - np.exp(-np.outer(t, roots**2) * diffusivity / radius**2) @ weights) / (1 + alpha)
    return {"t": t, "B": add_noise(rng, 10 * (1 - uptake), 0.03, decimals=3)}


def simulate_rain(rng):
    """Finite volumes for the effective saturation, under the rain in the example's rain.csv."""
    alpha = 0.045
    n = 1.7
    m = 1 - 1 / n
    saturated_conductivity = 40
    nodes, step = np.linspace(0, 80, 801, retstep=True)
    volumes = step * np.r_[0.5, np.ones(len(nodes) - 2), 0.5]
    _, millimetres = np.loadtxt(EXAMPLES_DIRECTORY / "rain" / "rain.csv", delimiter=",", skiprows=2).T

    def compute_rate(saturation, _, rain):
        power = saturation ** (1 / m)
        head = -((1 / power - 1) ** (1 / n)) / alpha
        conductivity = saturated_conductivity * np.sqrt(saturation) * (1 - (1 - power) ** m) ** 2
        flux = (conductivity[1:] + conductivity[:-1]) / 2 * (1 - np.diff(head) / step)
        return -np.diff(np.r_[rain, flux, conductivity[-1]]) / (0.36 * volumes)

    states = [np.full(len(nodes), (1 + (100 * alpha) ** n) ** -m)]
    options = {"ml": 1, "mu": 1, "rtol": 1e-8, "atol": 1e-8, "mxstep": 10_000}
    for rain in millimetres / 10:
        states.extend(odeint(compute_rate, states[-1], np.linspace(0, 1, 5), (rain,), **options)[1:])
    depths = [10, 25, 50]
    t, z = build_grid(np.arange(1, len(states)) / 4, depths)
    saturation = np.ravel([np.interp(depths, nodes, state) for state in states[1:]], order="F")
    return {"z": z, "t": t, "theta": add_noise(rng, 0.06 + 0.36 * saturation, 0.003, decimals=3)}


def simulate_voltammogram(rng):
    """Abel's integral equation for the flux at the electrode, which is constant in each short time interval."""
    diffusivity = 6.5e-6
    k0 = 0.005
    alpha = 0.55
    times, step = np.linspace(0, 14, 14_001, retstep=True)
    potentials = 0.55 - 0.1 * np.abs(times - 7)
    overpotentials = 38.92 * (potentials - 0.21)
    oxidation = k0 * np.exp((1 - alpha) * overpotentials)
    total = oxidation + k0 * np.exp(-alpha * overpotentials)
    # The oxidised species at the electrode is the convolution of the flux with these weights.
    weights = np.diff(2 * np.sqrt(step * np.arange(len(times) + 1) / (np.pi * diffusivity)))
    flux = np.zeros(len(times))
    for index in range(1, len(times)):
        history = flux[1:index] @ weights[index - 1 : 0 : -1]
        flux[index] = (1e-6 * oxidation[index] - total[index] * history) / (1 + total[index] * weights[0])
    rows = slice(100, None, 100)
    microamps = add_noise(rng, 1e6 * 96485 * 0.0707 * flux[rows], 0.15, decimals=2)
    return {"t": times[rows], "volts": potentials[rows].round(3), "microamps": microamps}


def simulate_quench(rng):
    """The cosine series for a step of flux, superposed over short time intervals."""
    k = 0.025
    capacity = 4000
    thickness = 0.02
    depth = 0.004
    t = np.arange(1, 81) * 0.5
    edges = np.linspace(0, 40, 1601)
    midpoints = (edges[1:] + edges[:-1]) / 2
    wavenumbers = np.pi * np.arange(1, 200) / thickness
    lags = np.maximum(t[:, None] - edges, 0)
    mode_responses = 1 - np.exp(-np.multiply.outer(lags, k / capacity * wavenumbers**2))
    mode_weights = 2 * np.cos(wavenumbers * depth) / (k * wavenumbers**2)
    step_responses = lags / capacity + mode_responses @ mode_weights
    flux = 900 * np.exp(-(((midpoints - 12) / 5) ** 2)) + 100
    temperature = 850 + np.diff(step_responses, axis=1) @ flux / thickness
    return {"t": t, "T": add_noise(rng, temperature, 0.5, decimals=1)}


def simulate_tomography(rng):
    """Quadratic elements on a fine polygon."""
    mesh = skfem.MeshTri.init_circle(6)
    basis = skfem.Basis(mesh, skfem.ElementTriP2())
    boundary_basis = skfem.FacetBasis(mesh, skfem.ElementTriP2())
    electrode_angles = np.arange(6) * np.pi / 3

    def compute_conductivity(x, y):
        conductive = np.exp(-((x - 0.4) ** 2 + (y - 0.3) ** 2) / 0.2)
        resistive = np.exp(-((x + 0.3) ** 2 + (y + 0.45) ** 2) / 0.25)
        return np.exp(0.8 * conductive - 0.6 * resistive)

    stiffness = skfem.BilinearForm(lambda u, v, w: compute_conductivity(*w.x) * dot(grad(u), grad(v))).assemble(basis)
    x, y = np.asarray(boundary_basis.global_coordinates())
    coupling_rows = []
    for angle in electrode_angles:
        contact = 3 * np.exp(25 * (x * np.cos(angle) + y * np.sin(angle) - 1))
        stiffness += skfem.BilinearForm(lambda u, v, w: w.contact * u * v).assemble(boundary_basis, contact=contact)
        coupling_rows.append(skfem.LinearForm(lambda v, w: w.contact * v).assemble(boundary_basis, contact=contact))
    coupling = scipy.sparse.csr_array(coupling_rows)
    # The block of ones grounds the sum of the electrodes' voltages.
    electrode_block = np.diag(coupling.sum(axis=1)) + 1
    matrix = scipy.sparse.block_array([[stiffness, -coupling.T], [-coupling, electrode_block]], format="csc")
    sensors = np.exp(1j * (electrode_angles[:, None] + np.pi / 6 + [-0.12, 0.12]).ravel())
    probes = basis.probes(0.9999 * np.array([sensors.real, sensors.imag]))
    columns = {"x": sensors.real.round(5), "y": sensors.imag.round(5)}
    for name, (source, sink) in {"A": (0, 3), "B": (1, 4), "C": (2, 5), "D": (0, 2)}.items():
        currents = np.r_[np.zeros(basis.N), np.eye(6)[source] - np.eye(6)[sink]]
        voltages = probes @ skfem.solve(matrix, currents)[:-6]
        columns[name] = add_noise(rng, voltages, 0.004, decimals=4)
    return columns


def build_heat_sink():
    """Return an extruded aluminium heat sink with a copper core and two mounting holes, in mm."""
    from netgen import occ

    profile = occ.Box((-20, -20, 0), (20, 20, 6))
    for x in np.linspace(-20, 18, 5):
        profile += occ.Box((x, -20, 6), (x + 2, 20, 24))
    core = occ.Cylinder((0, 0, -2), occ.Z, 8, 6)
    fins = profile - core
    for sign in (-1, 1):
        fins -= occ.Cylinder((14.25 * sign, 14 * sign, -1), occ.Z, 1.7, 8)
    shape = occ.Glue([core, fins])
    for solid, name in zip(shape.solids, ["core", "fins"], strict=True):
        solid.name = name
    for face in shape.solids[0].faces:
        face.name = "contact"
    shape.faces[occ.Z < 1e-3].name = "underside"
    shape.faces.Min(occ.Z).name = "chip"
    return shape


def simulate_heat_sink(rng):
    import ngsolve as ng
    from netgen.occ import OCCGeometry

    h, k_fins, k_core, power, air_temperature = 60e-6, 0.17, 0.39, 25, 22
    shape = build_heat_sink()
    path = EXAMPLES_DIRECTORY / "heatsink" / "heatsink.step"
    shape.WriteStep(str(path))
    # Without the time of writing, the file is the same each time.
    path.write_text(re.sub(r"FILE_NAME[^;]*", "FILE_NAME('heatsink','',(''),(''),'','','')", path.read_text()))
    mesh = ng.Mesh(OCCGeometry(shape).GenerateMesh(maxh=4, parallel_meshing=False))
    mesh.Curve(4)
    space = ng.H1(mesh, order=4)
    u, v = space.TnT()
    cooled = ng.ds("default")
    k = mesh.MaterialCF({"core": k_core, "fins": k_fins})
    matrix = ng.BilinearForm(k * ng.grad(u) * ng.grad(v) * ng.dx + h * u * v * cooled, symmetric=True).Assemble().mat
    load = ng.LinearForm(power / (np.pi * 8**2) * v * ng.ds("chip")).Assemble().vec
    rise = ng.GridFunction(space)
    rise.vec.data = matrix.Inverse(inverse="sparsecholesky") * load
    points = [(0, 0, -1), (8, 0, -1), (0, 14, 0), (-14, 0, 0), (18, -18, 0), (5, 0, 6), (-14, 10, 6)]
    points += [(1, 0, 14), (0, 0, 24), (0, -20, 22), (10.5, 5, 20), (20, 0, 12), (-19, 18, 24), (19, -15, 24)]
    x, y, z = np.transpose(points)
    temperature = air_temperature + rise(mesh(x, y, z)).ravel()
    return {"x": x, "y": y, "z": z, "T": add_noise(rng, temperature, 0.3, decimals=1)}


SIMULATORS = {
    "fin": simulate_fin,
    "aquifer": simulate_aquifer,
    "wall": simulate_wall,
    "poisson": simulate_poisson,
    "ignition": simulate_ignition,
    "pumping": simulate_pumping,
    "column": simulate_column,
    "soil": simulate_soil,
    "flash": simulate_flash,
    "bath": simulate_bath,
    "rain": simulate_rain,
    "voltammogram": simulate_voltammogram,
    "quench": simulate_quench,
    "tomography": simulate_tomography,
    "heatsink": simulate_heat_sink,
}


def format_csv(columns):
    lines = ["# Synthetic readings; problem.toml says how they were made.", ",".join(columns)]
    for row in zip(*columns.values(), strict=True):
        lines.append(",".join(cell if isinstance(cell, str) else f"{cell:g}" for cell in row))
    return "\n".join(lines) + "\n"


def main():
    for name, simulate in SIMULATORS.items():
        columns = simulate(np.random.default_rng(1))
        (EXAMPLES_DIRECTORY / name / "readings.csv").write_text(format_csv(columns), encoding="utf-8")


if __name__ == "__main__":
    main()
