"""Populations structured by age, size or a trait, for the `textbook` study."""

import numpy as np
from parts import TOLERANCES
from random_cases import draw_log_uniform, draw_uniform, round_significant
from scipy.integrate import cumulative_trapezoid, solve_ivp
from scipy.interpolate import CubicSpline
from textbook import LOOSE_TOLERANCES, Constants, TextbookProblem, draw_choice

# A Gaussian is below 1e-9 after this many standard deviations.
TAIL_SD_COUNT = 6.5


def integrate_moments(compute_rates, initial_values, duration):
    """Return the solution of a small system of ODEs, as a function of time."""
    return solve_ivp(
        compute_rates, (0, duration), initial_values, "DOP853", rtol=1e-11, atol=1e-13, dense_output=True
    ).sol


def compute_gaussian(x, mean, sd):
    return np.exp(-(((x - mean) / sd) ** 2) / 2) / (np.sqrt(2 * np.pi) * sd)


def draw_age_structure(rng):
    """McKendrick's equation with a renewal condition and crowding, in years.

    It starts from a cohort of juveniles, or from an age pyramid. The pyramid's newborns are only roughly its births, so
    a small discontinuity travels along a = t.
    """
    lifespan = draw_choice(rng, [10, 20, 40, 100])
    p = Constants(
        a1=lifespan * int(rng.integers(3, 6)) / 20,
        a2=lifespan * int(rng.integers(9, 15)) / 20,
        mu0=round_significant(rng.uniform(0.3, 2) / lifespan),
        mu1=round_significant(rng.uniform(0.01, 0.05) / lifespan),
        ageing=round_significant(lifespan * rng.uniform(0.13, 0.17)),
        n0=draw_log_uniform(rng, 10, 1e5),
        decline=round_significant(rng.uniform(2, 4) / lifespan),
    )
    p.crowding = round_significant(rng.uniform(0.5, 3) / (p.n0 * lifespan**2))
    duration = round(lifespan * rng.uniform(0.8, 2))
    is_pyramid = rng.random() < 0.5

    def compute_survival(age):
        return np.exp(-p.mu0 * age - p.mu1 * p.ageing * np.expm1(age / p.ageing))

    def compute_fertile_window(age):
        return np.maximum((age - p.a1) * (p.a2 - age), 0)

    def compute_initial_density(age):
        return p.n0 * (np.exp(-p.decline * age) if is_pyramid else np.sin(np.pi * age / p.a1) ** 2 * (age < p.a1))

    sample_ages = np.linspace(0, lifespan, 1001)
    pyramid_births = np.trapezoid(compute_fertile_window(sample_ages) * np.exp(-p.decline * sample_ages), sample_ages)
    p.fecundity = round_significant(rng.uniform(0.85, 1.15) / pyramid_births)

    def compute_solution(a, t, refinement):
        # Without crowding, the density is constant along characteristics once divided by the survival.
        ages, step = np.linspace(0, lifespan, 400 * refinement + 1, retstep=True)
        times = step * np.arange(int(duration / step) + 2)
        survival = compute_survival(ages)
        birth_weights = step * p.fecundity * compute_fertile_window(ages) * survival
        # Cohorts are ordered from the last born to the oldest founder.
        cohorts = np.r_[np.zeros(len(times) - 1), compute_initial_density(ages) / survival]
        births = np.zeros(len(times))
        totals = np.zeros(len(times))
        for index in range(len(times)):
            alive = cohorts[len(times) - 1 - index :][: len(ages)]
            births[index] = birth_weights @ alive
            # The trapezoidal rule takes the mean of the two sides of the discontinuity.
            alive[0] = births[index] if index else alive[0]
            totals[index] = np.trapezoid(alive * survival, dx=step)
            alive[0] = births[index] if index else (alive[0] + births[0]) / 2
        founder_ages = np.maximum(a - t, 0)
        founders = compute_initial_density(founder_ages) / compute_survival(founder_ages)
        density = compute_survival(a) * np.where(a > t, founders, CubicSpline(times, births)(t - a))
        # Crowding is independent of age, so it divides the density by a function of time.
        return density / CubicSpline(times, 1 + p.crowding * cumulative_trapezoid(totals, times, initial=0))(t)

    arguments = {
        "fields": ["n"],
        "equations": ["n_t + n_a = -(mortality + crowding*integral(n))*n"],
        "domain": {"a": [0, lifespan], "t": [0, duration]},
        "define": p.to_definitions(
            mortality="mu0 + mu1*exp(a/ageing)", fertility="fecundity*max((a - a1)*(a2 - a), 0)"
        ),
        "conditions": {
            "t = 0": "n = n0*exp(-decline*a)" if is_pyramid else "n = where(a < a1, n0*sin(pi*a/a1)^2, 0)",
            "a = 0": "n = integral(fertility*n)",
        },
    }
    return TextbookProblem(arguments, compute_solution, 2, LOOSE_TOLERANCES if is_pyramid else TOLERANCES)


def draw_fish_stock(rng):
    """Von Bertalanffy growth of seasonal recruits, which are fished above a minimum length. In cm and years."""
    p = Constants(
        K=draw_uniform(rng, 0.15, 0.5),
        L_inf=draw_uniform(rng, 30, 120),
        M=draw_uniform(rng, 0.15, 0.5),
        F=draw_uniform(rng, 0.1, 1),
        recruits=draw_log_uniform(rng, 1e3, 1e8),
    )
    p.L0, p.L_catch, max_length = (round(p.L_inf * rng.uniform(low, low + 0.1)) for low in (0.05, 0.4, 0.8))

    def compute_age(length):
        return np.log((p.L_inf - p.L0) / (p.L_inf - length)) / p.K

    def compute_solution(x, t):
        age = compute_age(x)
        survival = np.exp(-p.M * age - p.F * np.maximum(age - compute_age(p.L_catch), 0))
        return p.recruits * np.sin(np.pi * np.maximum(t - age, 0)) ** 4 * survival / (p.K * (p.L_inf - x))

    arguments = {
        "fields": ["n"],
        "equations": ["n_t + diff(growth*n, x) = -(M + where(x > L_catch, F, 0))*n"],
        "domain": {"x": [p.L0, max_length], "t": [0, int(rng.integers(4, 11))]},
        "define": p.to_definitions(growth="K*(L_inf - x)"),
        "conditions": {"t = 0": "n = 0", "x = L0": "growth*n = recruits*sin(pi*t)^4"},
    }
    return TextbookProblem(arguments, compute_solution)


def draw_crystalliser(rng):
    """Seed crystals that grow in a cooled batch and deplete its solute, in µm, minutes, and kg per kg of solvent."""
    p = Constants(
        seed_size=draw_uniform(rng, 50, 200),
        kg=draw_log_uniform(rng, 10, 100),
        order=draw_choice(rng, [1, 1.5, 2]),
        solubility=draw_uniform(rng, 0.1, 0.4),
        mass_factor=round_significant(1e-18 * rng.uniform(1200, 2200) * np.pi / 6),
    )
    duration = 30 * int(rng.integers(2, 9))
    p.seed_sd = round_significant(p.seed_size * rng.uniform(0.08, 0.15))
    p.cooling = round_significant(rng.uniform(0.3, 0.8) / duration)
    p.c0 = round_significant(p.solubility * rng.uniform(1.02, 1.1))
    p.count = round_significant(p.c0 * draw_log_uniform(rng, 0.005, 0.05) / (p.mass_factor * p.seed_size**3))

    def compute_concentration(mean_size):
        volume_increase = mean_size**3 - p.seed_size**3 + 3 * p.seed_sd**2 * (mean_size - p.seed_size)
        return p.c0 - p.mass_factor * p.count * volume_increase

    def compute_growth_rate(time, mean_size):
        saturation_ratio = compute_concentration(mean_size) / (p.solubility * np.exp(-p.cooling * time))
        return p.kg * np.maximum(saturation_ratio - 1, 0) ** p.order

    compute_mean_size = integrate_moments(compute_growth_rate, [p.seed_size], duration)
    max_size = round_significant(1.1 * compute_mean_size(duration)[0] + TAIL_SD_COUNT * p.seed_sd, 2)

    def compute_solution(x, t):
        (mean_size,) = compute_mean_size(t)
        return [p.count * compute_gaussian(x, mean_size, p.seed_sd), compute_concentration(mean_size)]

    arguments = {
        "fields": ["n"],
        "scalars": ["c"],
        "equations": ["n_t + G*n_x = 0", "c_t = -3*mass_factor*G*integral(x^2*n)"],
        "domain": {"x": [0, max_size], "t": [0, duration]},
        "define": p.to_definitions(c_sat="solubility*exp(-cooling*t)", G="kg*max(c/c_sat - 1, 0)^order"),
        "conditions": {
            "t = 0": ["n = count*exp(-((x - seed_size)/seed_sd)^2/2)/(sqrt(2*pi)*seed_sd)", "c = c0"],
            "x = 0": "n = 0",
        },
    }
    return TextbookProblem(arguments, compute_solution)


def draw_moving_optimum(rng):
    """Mutation, selection and competition in a trait whose optimum moves. The density stays Gaussian."""
    p = Constants(
        r=draw_uniform(rng, 0.2, 1),
        K=draw_log_uniform(rng, 1e3, 1e6),
        selection=draw_log_uniform(rng, 0.02, 0.2),
        D=draw_log_uniform(rng, 5e-4, 1e-2),
        sd0=draw_uniform(rng, 0.2, 0.6),
    )
    p.N0 = round_significant(p.K * draw_log_uniform(rng, 0.01, 1))
    # The population dies out above a speed of about 2 sqrt(r D).
    p.speed = round_significant(rng.uniform(0.2, 0.9) * 2 * np.sqrt(p.r * p.D))
    duration = 10 * int(rng.integers(4, 16))

    def compute_rates(time, moments):
        total, mean, variance = moments
        lag = mean - p.speed * time
        fitness = p.r * (1 - total / p.K) - p.selection * (variance + lag**2)
        return [total * fitness, -2 * p.selection * variance * lag, 2 * p.D - 2 * p.selection * variance**2]

    compute_moments = integrate_moments(compute_rates, [p.N0, 0, p.sd0**2], duration)
    margin = TAIL_SD_COUNT * max(p.sd0, (p.D / p.selection) ** 0.25)
    bounds = [float(np.floor(-margin)), float(np.ceil(p.speed * duration + margin))]

    def compute_solution(x, t):
        total, mean, variance = compute_moments(t)
        return total * compute_gaussian(x, mean, np.sqrt(variance))

    arguments = {
        "fields": ["n"],
        "equations": ["n_t = D*n_xx + (r*(1 - integral(n)/K) - selection*(x - speed*t)^2)*n"],
        "domain": {"x": bounds, "t": [0, duration]},
        "define": p.to_definitions(),
        "conditions": {"t = 0": "n = N0*exp(-(x/sd0)^2/2)/(sqrt(2*pi)*sd0)", "boundary": "n = 0"},
    }
    return TextbookProblem(arguments, compute_solution)


FAMILIES = {
    "age-structure": draw_age_structure,
    "fish-stock": draw_fish_stock,
    "crystalliser": draw_crystalliser,
    "moving-optimum": draw_moving_optimum,
}
