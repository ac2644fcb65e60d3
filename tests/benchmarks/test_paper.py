import numpy as np
import paper_poisson
import pytest


def test_poisson_experiments_reproduce_documented_results():
    counts = (10, 20, 40)
    for kernel, rate in {"natural": 2, "matern72": 4}.items():
        error, sd, verified = paper_poisson.measure_errors(kernel, counts)
        assert all(verified)
        assert paper_poisson.compute_rates(error, counts) == pytest.approx(rate, abs=0.2)
        assert np.all((0.1 * sd < error) & (error < sd))

    plug_in = paper_poisson.infer_theta("natural", 5, "plug-in").draws["θ"]
    marginal = paper_poisson.infer_theta("natural", 5, "marginal").draws["θ"]
    assert np.quantile(plug_in, 0.975) < 0.9
    assert np.quantile(marginal, 0.025) < 1 < np.quantile(marginal, 0.975)

    resolved = paper_poisson.infer_theta("matern72", 10, "marginal")
    _, _, exact = paper_poisson.compute_exact_posterior()
    assert resolved.draws["θ"].mean() == pytest.approx(exact.mean(), abs=0.002)
    assert resolved.draws["θ"].std() == pytest.approx(exact.std(), rel=0.05)
