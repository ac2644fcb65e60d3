"""The Python samples in the manual of release 0.1.0 still run unchanged."""

import re
from pathlib import Path

import pytest

# A copy of `docs/python.md` at that release. Never edit it.
RELEASED_PAGE = Path(__file__).parents[1] / "data/python-0.1.0.md"


def test_released_samples_run_and_give_their_documented_values():
    samples = re.findall(r"```python\n(.*?)```", RELEASED_PAGE.read_text(encoding="utf-8"), re.DOTALL)
    assert len(samples) == 3
    variables = {}
    for sample in samples:
        exec(sample, variables)
    estimate = variables["table"].loc["k"]
    assert estimate["mean"] == pytest.approx(2.5, abs=0.01)
    assert variables["mean"] == pytest.approx(variables["readings"]["u"], abs=1e-6)
    assert variables["at_truth"] > variables["log_likelihood"]([2.6])
    assert variables["middle"] == pytest.approx(1 / 16, rel=1e-3)
    # emcee is not seeded here. Its 2,000 draws give the mean to about a tenth of an sd.
    assert variables["k"].mean() == pytest.approx(estimate["mean"], abs=estimate["sd"])
