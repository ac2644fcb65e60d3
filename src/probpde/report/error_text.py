"""The line and the table rows that say which errors the measurements were given."""

from probpde.io.outputs.manifest import Summary

_MAX_LISTED_ROWS = 50


def format_error_line(summary: Summary) -> str:
    """Return one sentence for all data blocks, or "" if their noise is independent and Gaussian."""
    blocks = summary.get("error_model", [])
    phrases = []
    if outlier_count := sum(len(block["down_weighted"]) for block in blocks):
        phrases.append(f"{outlier_count:,} outlier{'s' if outlier_count > 1 else ''} down-weighted")
    for block in blocks:
        phrases += [
            _describe_component(key, component)[0]
            for key, component in block["components"].items()
            if key != "outliers"
        ]
    return f"Error model: {'; '.join(dict.fromkeys(phrases))}." if phrases else ""


def build_component_rows(summary: Summary) -> list[list[str]]:
    """Return a header, and a row for each component with the blocks that share it; or nothing if there is none."""
    numbers_by_cells: dict[tuple[str, ...], list[int]] = {}
    for number, block in enumerate(summary.get("error_model", []), start=1):
        for key, component in block["components"].items():
            probability = f"{component['probability']:.0%}" if "probability" in component else ""
            numbers_by_cells.setdefault((*_describe_component(key, component), probability), []).append(number)
    rows = [[*cells, _format_block_numbers(numbers)] for cells, numbers in numbers_by_cells.items()]
    return [["", "size", "probability", "data blocks"], *rows] if rows else []


def build_outlier_rows(summary: Summary) -> list[list[str]]:
    """Return a header, and a row for each of the largest outliers; or nothing if there is none."""
    outliers = [
        (row["location"] or f"data[{number}], measurement {row['index'] + 1}", row["z_score"])
        for number, block in enumerate(summary.get("error_model", []), start=1)
        for row in block["down_weighted"]
    ]
    outliers.sort(key=lambda outlier: -abs(outlier[1]))
    rows = [[location, f"{z_score:+.1f}"] for location, z_score in outliers[:_MAX_LISTED_ROWS]]
    if len(outliers) > _MAX_LISTED_ROWS:
        rows.append([f"{len(outliers) - _MAX_LISTED_ROWS:,} smaller ones, which are in summary.json", ""])
    return [["", "residual in sds"], *rows] if rows else []


def build_budget_rows(summary: Summary) -> list[list[str]]:
    """Return a header, and each estimate's variance by source; or nothing if there is no estimate."""
    budget = summary.get("variance_budget")
    if not budget:
        return []
    rows = [[name, *(f"{fraction:.0%}" for fraction in fractions.values())] for name, fractions in budget.items()]
    return [["", *next(iter(budget.values()))], *rows]


def _format_block_numbers(numbers: list[int]) -> str:
    if len(numbers) > 2 and numbers[-1] - numbers[0] == len(numbers) - 1:
        return f"{numbers[0]} to {numbers[-1]}"
    return ", ".join(map(str, numbers))


def _describe_component(key: str, component: Summary) -> tuple[str, str]:
    """Return the name and the size of a component."""
    match key:
        case "outliers":
            return "outliers", f"{component['count']:,} down-weighted"
        case "uneven_noise":
            return f"noise that differs between {component['between']}", "sd {:.2g} to {:.2g}".format(*component["sd"])
        case "growing_noise":
            return "noise that grows with the signal", "sd {:.2g} to {:.2g}".format(*component["sd"])
        case "drift":
            length = (
                f"{component['length']:.2g}" if "length" in component else f"{component['length_in_rows']:.0f} rows"
            )
            return f"drift along {component['along'] or 'the rows'}", f"sd {component['sd']:.2g}, length {length}"
        case "offsets":
            return f"an offset for each {component['between'].removesuffix('s')}", f"sd {component['sd']:.2g}"
        case "positions":
            return "misplaced sensors", f"sd {component['sd']:.2g}"
        case "sensor_parameters" | "experiment_parameters":
            sizes = ", ".join(f"sd of {name} {sd:.2g}" for name, sd in component["sd"].items())
            verb = "differs" if len(component["sd"]) == 1 else "differ"
            return f"{', '.join(component['sd'])} {verb} between {component['between']}", sizes
        case "autocorrelation":
            return f"AR(1) noise along {component['along']}", f"the parameter {component['parameter']}"
        case "student_t":
            return "Student t noise", f"{component['degrees_of_freedom']:g} degrees of freedom"
        case "censoring":
            return "censored measurements", f"{component['count']:,} censored"
        case "noisy_tables":
            return "noise in the tables", ", ".join(component["names"])
        case _:
            return key, ""
