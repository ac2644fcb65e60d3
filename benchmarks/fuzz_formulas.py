"""Fuzz the formulas in every key of a problem: each must load or raise `InputError` within a timeout.

python benchmarks/fuzz_formulas.py [SEED] [CPU SECONDS]
"""

import random
import re
import signal
import sys
import time
import traceback
import warnings
from collections import Counter
from pathlib import Path
from typing import Any

import probpde

TIMEOUT_SECONDS = 4.0
NUMBERS = ["0", "1", "2", "3", "-1", "0.5", "1000", "999", "1e-300", "1e308", "1e5", "pi"]
NAMES = ["x", "x", "y", "t", "u", "u", "u_x", "u_xx", "u_t", "u_xy", "k", "c", "d", "s", "predicted", "g(x)", "g(u)"]
FUNCTIONS = "exp log sqrt sin cos tan asin acos atan sinh cosh tanh erf erfc abs step delta laplace dn g".split()  # noqa: SIM905
EXPRESSION_PATTERNS = [
    *(f"(# {operator} #)" for operator in "++--**//^^"),
    *(f"{name}(#)" for name in FUNCTIONS),
    *["(-#)", "#^2", "max(#, #)", "min(#, #, #)", "atan2(#, #)", "where(?, #, #)", "diff(#, x)", "diff(#, x, x, x)"],
    *["diff(#, t)", "div(#*grad(#))", "dot(grad(#), [#, #])", "delta(x - #, y - #)", "normal(x)", "u(x=#)"],
    *["integral(#, x, #, #)", "integral(#, over=domain)", "integral(#, over=boundary)", "integral(#, over=?)"],
]
PREDICATE_PATTERNS = [
    "# < #",
    "x = #",
    "t = #",
    "# >= #",
    "# != #",
    "(? and ?)",
    "(? or ?)",
    "(not ?)",
    "x = 0",
    "n = 'a'",
]
PRIOR_PATTERNS = [
    "Normal(#, #)",
    "LogUniform(#, #)",
    "Gamma(#, #)",
    "TruncatedNormal(#, #, #, #)",
    "GaussianField(x, sd=#)",
]
CORRUPTIONS = [*"()[],=<*^'\".e_²−×κ\0\n\\{", "**", " and ", "not ", "==", "\ud800", "1e", "over=", "[]", "()"]
# The keys that take a formula, and the patterns for each.
PATTERNS_BY_KEY = {
    "equations": ["u_xx = #", "# = #", "laplace(u) + # = 0", "u_t = laplace(u) + #", "div(#*grad(u)) = #"],
    "condition": ["u = #", "# = 0", "dn(u) = #"],
    "scalar": ["c = #", "# = #", "c_t = #", "c = integral(#, over=domain)"],
    "initial_condition": ["u = #"],
    "boundary_selector": ["?"],
    "prior": PRIOR_PATTERNS,
    "where": ["?"],
    **{key: ["#"] for key in ("d", "end", "observe", "value", "at", "noise", "predict", "guess", "argument", "radius")},
}


def expand_pattern(pattern: str, depth: int, generator: random.Random) -> str:
    """Replace each # in `pattern` by a random expression and each ? by a random predicate, nested up to `depth`."""

    def expand_placeholder(match: re.Match[str]) -> str:
        if match.group() == "?":
            predicate = generator.choice(PREDICATE_PATTERNS if depth > 0 else PREDICATE_PATTERNS[:5])
            return expand_pattern(predicate, depth - 1, generator)
        if depth <= 0 or generator.random() < 0.25:
            leaves = generator.choice([NUMBERS, NAMES[:4], NAMES])
            return generator.choice(leaves)
        return expand_pattern(generator.choice(EXPRESSION_PATTERNS), depth - 1, generator)

    return re.sub("[#?]", expand_placeholder, pattern)


def generate_formula(pattern: str, generator: random.Random) -> str:
    """Expand `pattern`, occasionally with deep nesting or with corrupted characters."""
    if generator.random() < 0.03:
        layer = expand_pattern(generator.choice(EXPRESSION_PATTERNS).replace("#", "@", 1), 0, generator)
        for _ in range(generator.choice([5, 15, 40])):
            pattern = pattern.replace("#", layer.replace("@", "#"), 1)
    text = expand_pattern(pattern, generator.choice([1, 2, 2, 3, 4]), generator)
    while generator.random() < 0.15:
        start = generator.randrange(len(text) + 1)
        insertion = generator.choice(["", *CORRUPTIONS])
        stop = start + generator.randrange(3)
        text = text[:start] + insertion + text[stop:]
    return text


def generate_problem(generator: random.Random) -> tuple[str, dict[str, Any]]:
    """Return the description and the keys of a problem that has a random formula in one key."""
    key = generator.choice([*PATTERNS_BY_KEY, "equations", "equations", "equations", "condition", "observe", "scalar"])
    formula = generate_formula(generator.choice(PATTERNS_BY_KEY[key]), generator)
    overrides = {key: formula}
    has_time = key == "initial_condition" or generator.random() < 0.3
    is_planar = key == "radius" or generator.random() < 0.3

    domain = {"x": [0, overrides.get("end", 1)]}
    equation = "k*laplace(u) + d = 0"
    conditions: dict[str, Any] = {"boundary": overrides.get("condition", "u = 0")}
    if is_planar:
        domain["y"] = [0, 1]
    if has_time:
        domain["t"] = [0, 1]
        equation = "u_t = k*laplace(u) + d"
        conditions["t = 0"] = overrides.get("initial_condition", "u = 0")
    if key == "boundary_selector":
        conditions[formula] = "u = 1"

    rows = {"x": [0.3, 0.4], "y": [0.3, 0.4], "t": [0.5, 1], "u": [1, 2], "s": [0, 2], "n": ["a", "b"]}
    block = {"file": rows, "value": "u", "noise": 1}
    if key == "at":
        block["at"] = {"x": formula}
    elif key in ("observe", "value", "noise", "where"):
        block[key] = formula

    content = {
        "fields": ["u"],
        "equations": overrides.get("equations", equation),
        "domain": domain,
        "define": {"c": 2, "d": overrides.get("d", 1)},
        "parameters": {"k": overrides.get("prior", "LogNormal(0, 1)")},
        "conditions": conditions,
        "tables": {"g": {"file": rows, "argument": overrides.get("argument", "s"), "value": "u"}},
        "data": block,
        "predict": {"p": {"observe": formula, "at": dict.fromkeys(domain, 0.5)}} if key == "predict" else {},
        "guess": {"u": formula} if key == "guess" else {},
        "holes": {"h": {"ball": {"centre": [0.7, 0.7], "radius": formula}}} if key == "radius" else {},
    }
    if key == "scalar":
        content |= {"scalars": ["c"], "equations": [equation, formula], "define": {"d": "c"}}
        if "c_t" in formula and has_time:
            conditions["t = 0"] = ["u = 0", "c = 0"]
    elif generator.random() < 0.1:
        content |= {"experiments": {"one": {}, "two": {"define": {"c": 3}}}, "data": block | {"experiment": "two"}}
    return f"{key} on {''.join(domain)}: {formula!r}", content


def load_problem(content: dict[str, Any]) -> str:
    """Return "accepted", "rejected", or the unexpected exception with its source location."""
    try:
        with warnings.catch_warnings(action="error"):
            repr(probpde.Problem(**content))
    except probpde.InputError:
        return "rejected"
    except (Exception, KeyboardInterrupt) as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if "probpde" in frame.filename]
        cause = "timeout" if isinstance(error, KeyboardInterrupt) else repr(error)[:70]
        return f"{cause} at {Path(frames[-1].filename).name}:{frames[-1].lineno}"
    return "accepted"


def main(seed: int = 0, seconds: int = 60) -> None:
    signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    generator = random.Random(seed)
    counts = Counter[str]()
    shortest_examples: dict[str, str] = {}
    while time.process_time() < seconds:
        description, content = generate_problem(generator)
        signal.setitimer(signal.ITIMER_VIRTUAL, TIMEOUT_SECONDS)
        status = load_problem(content)
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        counts[status] += 1
        shortest_examples[status] = min(shortest_examples.get(status, description), description, key=len)
    for status, count in counts.most_common():
        print(f"{count:6} {status}")
        if status not in ("accepted", "rejected"):
            print(f"       {shortest_examples[status][:300]}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
