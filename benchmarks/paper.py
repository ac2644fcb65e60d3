"""The paper's experiments: draws the figures of docs/method/paper.md, and prints its tables.

python benchmarks/paper.py [--out docs/figures] [--only NAME]
"""

import argparse
from pathlib import Path

import paper_allen_cahn
import paper_poisson

# Each returns a figure and the rows of a table.
EXPERIMENTS = {
    "poisson-samples": paper_poisson.run_samples_experiment,
    "poisson-convergence": paper_poisson.run_convergence_experiment,
    "poisson-theta": paper_poisson.run_theta_experiment,
    "allen-cahn-solutions": paper_allen_cahn.run_solutions_experiment,
    "allen-cahn-delta": paper_allen_cahn.run_delta_experiment,
}


def format_table(rows):
    """Return a Markdown table of `rows`, which map headings to cells. A row may omit headings."""
    headings = list(dict.fromkeys(heading for row in rows for heading in row))
    lines = [f"| {' | '.join(headings)} |", "|---|" + "---:|" * (len(headings) - 1)]
    for row in rows:
        cells = (_format_cell(row.get(heading, "")) for heading in headings)
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def _format_cell(value):
    if isinstance(value, bool):
        return "yes" if value else "**no**"
    return str(value)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, default=Path(__file__).parents[1] / "docs" / "figures", metavar="DIR")
    parser.add_argument("--only", choices=EXPERIMENTS, metavar="NAME", help=f"one of {', '.join(EXPERIMENTS)}")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    for name in [options.only] if options.only else EXPERIMENTS:
        print(f"## {name}\n", flush=True)
        figure, rows = EXPERIMENTS[name]()
        figure.savefig(options.out / f"{name}.png", dpi=85)
        print(format_table(rows), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
