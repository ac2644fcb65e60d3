"""Write one result directory of each command into a zip, for the test that later releases open them.

python tools/make_result_fixtures.py tests/data/format-1.zip

Run it with the release whose format is to be kept. The measurements are synthetic, from closed forms.
The images are removed from the reports, which nothing reads, to keep the file small.
"""

import json
import re
import sys
import tempfile
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd

import probpde

ROD = """
title = "Rod"
fields = ["u"]
equations = ["-k*u_xx = 2"]
domain = { x = [0, 1] }
conditions = { boundary = "u = 0" }
parameters = { k = "LogNormal(0, 1)" }
data = [{ file = "rod.csv", noise = 0.01 }]
predict = { middle = { observe = "u", at = { x = 0.5 } } }
sampler = { draws = 100 }
"""
SOURCE = """
fields = ["u"]
equations = ["-u_xx = f"]
domain = { x = [0, 1] }
conditions = { boundary = "u = 0" }
parameters = { f = "GaussianField(x, mean=1, sd=1, length=0.1, smoothness=1.5)" }
data = [{ file = "rod.csv", noise = 0.01 }]
sampler = { draws = 100 }
"""
BRATU = """
fields = ["u"]
equations = ["u_xx + lam*exp(u) = 0"]
domain = { x = [0, 1] }
conditions = { boundary = "u = 0" }
parameters = { lam = "Uniform(2.5, 3.2)" }
data = [{ file = "bratu.csv", noise = 0.8 }]
sampler = { draws = 100 }
"""
X = np.linspace(0.1, 0.9, 5)
FUNCTION_POINTS = [0.0137, 0.333, 0.505, 0.9871]


def write_results(directory):
    noise = np.random.default_rng(0).normal(0, 0.01, len(X))
    pd.DataFrame({"x": X, "u": (X * (1 - X) / 2 + noise).round(4)}).to_csv(directory / "rod.csv", index=False)
    (directory / "bratu.csv").write_text("x,u\n0.5,1.2\n")
    problems = {}
    for name, text in {"rod": ROD, "source": SOURCE, "bratu": BRATU}.items():
        (directory / f"{name}.toml").write_text(text)
        problems[name] = probpde.load(directory / f"{name}.toml")
    results = {
        "infer": probpde.infer(problems["rod"]),
        "infer-function": probpde.infer(problems["source"]),
        "infer-branches": probpde.infer(problems["bratu"]),
        "calibrate": probpde.calibrate(problems["rod"], 3),
        "design": probpde.design(problems["rod"], 2),
    }
    for name, result in results.items():
        result.save(directory / name)
    probpde.solve(problems["rod"], {"k": 2}).save(directory / "solve", X)
    function = results["infer-function"].functions["f"]
    expected = {
        "points": FUNCTION_POINTS,
        "mean": function.mean(FUNCTION_POINTS).tolist(),
        "sd": function.sd(FUNCTION_POINTS).tolist(),
        "first_draw": function.draws(FUNCTION_POINTS)[0].tolist(),
    }
    (directory / "function-values.json").write_text(json.dumps(expected))


def main(archive_path):
    with tempfile.TemporaryDirectory() as name, zipfile.ZipFile(archive_path, "w") as archive:
        write_results(Path(name))
        for path in sorted(path for path in Path(name).rglob("*") if path.is_file()):
            content = path.read_bytes()
            if path.suffix == ".html":
                content = re.sub(rb'base64,[^"]*', b"base64,", content)
            archive.writestr(zipfile.ZipInfo(path.relative_to(name).as_posix()), content, zipfile.ZIP_DEFLATED, 9)


if __name__ == "__main__":
    main(sys.argv[1])
