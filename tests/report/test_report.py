"""The report in a real browser."""

import os
import re
import shutil
import subprocess

import pytest
from helpers import build_fin_problem, simulate_fin_measurements

import probpde

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
INJECTED_MARKUP = '<script>document.title = "run"</script><img src=x onerror="document.title = \'run\'">'
# The page's own policy would stop this probe, and any attack with it, so the copy that is tested lacks the policy.
PROBE = """<script>addEventListener("load", () => document.body.dataset.results = [
    document.title == "run",
    [...document.images].filter(image => image.naturalWidth > 500).length,
    document.images.length,
    [...document.querySelectorAll("mfrac")].every(fraction => fraction.firstChild.getBoundingClientRect().bottom
        <= fraction.lastChild.getBoundingClientRect().top),
    performance.getEntriesByType("resource").length,
    document.documentElement.scrollWidth <= innerWidth,
].join(" "))</script>"""


@pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")
def test_report_renders_offline_and_executes_no_user_text(tmp_path):
    table = simulate_fin_measurements() | {"sensor": [INJECTED_MARKUP[:40]] * 9}
    block = {"file": table, "noise": 0.02, "observe": "u + shift", "value": "u"}
    priors = {"rate": "LogNormal(1, 1)", "base": "Normal(0, 5)", "shift": {"prior": "Normal(0, 0.1)", "per": "sensor"}}
    problem = probpde.Problem(
        **build_fin_problem()._inverse_problem.spec.model_dump(include={"fields", "domain", "conditions"}),
        equations=["u_xx/rate = u"],
        title=INJECTED_MARKUP,
        parameters=priors,
        data=[block],
    )
    probpde.infer(problem).save(tmp_path)
    page, policy_count = re.subn(r"<meta http-equiv.*?>", PROBE, (tmp_path / "report.html").read_text(encoding="utf-8"))
    (tmp_path / "probed.html").write_text(page, encoding="utf-8")
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    command = [CHROMIUM, *(f"--{flag}" for flag in flags.split()), f"--user-data-dir={tmp_path / 'profile'}"]
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        command.append("--no-sandbox")
    process = subprocess.run(
        [*command, "--dump-dom", (tmp_path / "probed.html").as_uri()], capture_output=True, text=True, timeout=120
    )
    assert policy_count == 1
    assert re.findall('data-results="(.*?)"', process.stdout) == ["false 3 3 true 0 true"]
