"""The `probpde` command. Exit status 0: verified; 2: invalid input; 3: not verified; 130: interrupted."""

import io
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NoReturn

import typer

import probpde
from probpde.errors import InputError, ProbpdeWarning, UnresolvedError, prefix_errors
from probpde.io.inputs import examples
from probpde.io.outputs.directory import CHECKPOINT, lock_directory

if TYPE_CHECKING:
    from probpde.io.outputs.provenance import ProblemSource
    from probpde.parallel.progress import ProgressCallback

_EXIT_VERIFIED = 0
_EXIT_INVALID_INPUT = 2
_EXIT_NOT_VERIFIED = 3
_EXIT_INTERRUPTED = 130
_DIRECTORY_SUFFIX_BY_COMMAND = {
    "infer": "posterior",
    "solve": "solution",
    "calibrate": "calibration",
    "design": "design",
}

app = typer.Typer(
    help=probpde.__doc__,
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)

ProblemFile = Annotated[Path, typer.Argument(help="The problem file (TOML).", metavar="FILE")]
OutputDirectory = Annotated[
    Path | None,
    typer.Option("--out", metavar="DIR", help="The output directory. By default it is named after the problem."),
]
Workers = Annotated[int | None, typer.Option(metavar="N", help="The maximum number of cores to use. By default, all.")]
SchedulerAddress = Annotated[
    str | None, typer.Option("--scheduler", metavar="ADDRESS", help="Use the workers of this dask scheduler.")
]
Resume = Annotated[bool, typer.Option("--resume", help="Resume from the checkpoint in the output directory, if any.")]


@dataclass(frozen=True)
class _RunFlags:
    """The flags of the commands that use workers and checkpoints."""

    workers: int | None
    scheduler_address: str | None
    resume: bool

    def to_api_options(self, output_directory: Path) -> dict[str, Any]:
        return {
            "workers": self.workers,
            "client": self.scheduler_address,
            "checkpoint": output_directory,
            "resume": self.resume,
        }


@dataclass(frozen=True)
class _Computation:
    """A command whose inputs are loaded."""

    source: ProblemSource
    run: Callable[..., Any]
    """A public function with the problem bound. It takes `strict`, `progress` and any run options."""
    save_options: Mapping[str, Any] = field(default_factory=dict)


def _show_version(is_requested: bool) -> None:
    if is_requested:
        typer.echo(f"probpde {probpde.__version__}")
        raise typer.Exit


@app.callback()
def _configure_streams(
    version: Annotated[bool, typer.Option("--version", help="Show the version.", callback=_show_version)] = False,
) -> None:
    # Names and titles may hold characters that the terminal's encoding lacks, as cp1252 lacks Greek.
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")


@app.command("infer")
def run_inference(
    file: ProblemFile,
    by: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="Fit each group of this data column independently.")
    ] = None,
    workers: Workers = None,
    scheduler_address: SchedulerAddress = None,
    resume: Resume = False,
    output_directory: OutputDirectory = None,
) -> None:
    """Estimate the parameters from the measurements."""

    def load_inputs() -> _Computation:
        problem = probpde.load(file, by=by)
        return _Computation(problem._source, _prefix_errors_with(file, partial(probpde.infer, problem)))

    _run_command("infer", file, output_directory, load_inputs, _RunFlags(workers, scheduler_address, resume))


@app.command("solve")
def run_solver(
    file: ProblemFile,
    assignments: Annotated[
        list[str] | None, typer.Option("--set", metavar="NAME=VALUE", help="The value of a parameter.")
    ] = None,
    at: Annotated[Path | None, typer.Option(help="A table of points at which to evaluate the solution.")] = None,
    experiment: Annotated[
        str | None, typer.Option(metavar="NAME", help="The experiment to solve, if there are several.")
    ] = None,
    output_directory: OutputDirectory = None,
) -> None:
    """Solve the equations, with an sd for the solver's error."""

    def load_inputs() -> _Computation:
        problem = probpde.load(file)
        with prefix_errors("--at"):
            points = None if at is None else problem.read_points(at, experiment)
        run = partial(probpde.solve, problem, _parse_assignments(assignments or []), experiment=experiment)
        return _Computation(problem._source.with_input(at), _prefix_errors_with(file, run), {"points": points})

    _run_command("solve", file, output_directory, load_inputs)


@app.command("check")
def check_problem(file: ProblemFile) -> None:
    """Validate the inputs and show how they were interpreted."""
    with _exit_on_error():
        typer.echo(repr(probpde.load(file)))


@app.command("calibrate")
def run_calibration(
    file: ProblemFile,
    runs: Annotated[int, typer.Option(metavar="N", help="The number of data sets to simulate and fit.")] = 100,
    workers: Workers = None,
    scheduler_address: SchedulerAddress = None,
    resume: Resume = False,
    output_directory: OutputDirectory = None,
) -> None:
    """Test the coverage of credible intervals on simulated data."""

    def load_inputs() -> _Computation:
        problem = probpde.load(file)
        return _Computation(problem._source, _prefix_errors_with(file, partial(probpde.calibrate, problem, runs)))

    _run_command("calibrate", file, output_directory, load_inputs, _RunFlags(workers, scheduler_address, resume))


@app.command("design")
def run_design(
    file: ProblemFile,
    sensors: Annotated[int, typer.Option(metavar="N", help="The number of sensors to choose.")],
    observe: Annotated[
        str | None, typer.Option(metavar="FORMULA", help="The measured quantity. By default, as in [[data]].")
    ] = None,
    noise: Annotated[
        str | None, typer.Option(metavar="FORMULA", help="The sd of a measurement. By default, as in [[data]].")
    ] = None,
    every: Annotated[
        float | None, typer.Option(metavar="TIME", help="Make each sensor a logger with this sampling interval.")
    ] = None,
    where: Annotated[
        str | None,
        typer.Option(metavar="TEST", help='Use only points that satisfy this, as in "y = 0 and t < 60".'),
    ] = None,
    at: Annotated[Path | None, typer.Option(help="A table of candidate points.")] = None,
    experiment: Annotated[str | None, typer.Option(metavar="NAME", help="Use only this experiment.")] = None,
    goals: Annotated[
        list[str] | None,
        typer.Option(
            "--goal", metavar="NAME", help="A parameter or prediction whose sd is to be minimised. By default, all."
        ),
    ] = None,
    workers: Workers = None,
    scheduler_address: SchedulerAddress = None,
    resume: Resume = False,
    output_directory: OutputDirectory = None,
) -> None:
    """Choose sensor locations and measurement times."""

    def load_inputs() -> _Computation:
        from probpde.io.inputs.problem_file import load_plan
        from probpde.io.outputs.provenance import ProblemSource

        plan, _ = load_plan(file)
        source = ProblemSource.from_problem(plan.problem, file)
        # `design` takes the path, since data files may not exist yet, and prefixes its errors itself.
        run = partial(
            probpde.design,
            file,
            sensors,
            observe=observe,
            noise=noise,
            every=every,
            where=where,
            at=at,
            experiment=experiment,
            goals=goals or (),
        )
        return _Computation(source.with_input(at), run)

    _run_command("design", file, output_directory, load_inputs, _RunFlags(workers, scheduler_address, resume))


@app.command("compare")
def compare_results(
    directories: Annotated[list[Path], typer.Argument(metavar="DIR...", help="Output directories of `infer`.")],
) -> None:
    """Rank fits of the same measurements by evidence and by cross-validation."""
    with _exit_on_error():
        comparison = probpde.compare(*directories)
    typer.echo(repr(comparison))
    raise typer.Exit(_EXIT_VERIFIED if comparison.verified else _EXIT_NOT_VERIFIED)


@app.command("example")
def list_or_copy_example(
    name: Annotated[str | None, typer.Argument(help="Omit it to list the examples.")] = None,
    output_directory: Annotated[
        Path | None, typer.Argument(metavar="[DIR]", help="The output directory. By default, the example's name.")
    ] = None,
) -> None:
    """List the bundled examples, or copy one."""
    if name is None:
        for example_name, title in examples.read_titles().items():
            typer.echo(f"{example_name:12}{title}")
        return
    with _exit_on_error():
        problem_path = examples.copy_example(name, output_directory or Path(name))
    typer.echo(f"Copied. Next: probpde {examples.get_command(name)} {problem_path}")


def _run_command(
    command: str,
    file: Path,
    output_directory: Path | None,
    load_inputs: Callable[[], _Computation],
    flags: _RunFlags | None = None,
) -> NoReturn:
    """Load the inputs, lock the output directory, compute the result, save it, print it and exit.

    Args:
        command: The name of the command, as `summary.json` records it.
        file: The problem file.
        output_directory: The value of `--out`, or None for the default.
        load_inputs: Reads and validates the inputs. It is called before the output directory is created.
        flags: None for a command that uses neither workers nor a checkpoint.
    """
    with _exit_on_error():
        computation = load_inputs()
        output_directory = output_directory or _get_default_directory(file, command)
        options = flags.to_api_options(output_directory) if flags else {}
        # The warnings are printed with the result.
        with lock_directory(output_directory), warnings.catch_warnings(action="ignore", category=ProbpdeWarning):
            _validate_output(output_directory, command, computation.source)
            _report_checkpoint(output_directory, resume=flags is not None and flags.resume)
            with _exit_on_interrupt(output_directory), _show_progress() as progress:
                result = computation.run(strict=False, progress=progress, **options)
                progress("Writing the report")
                result.save(output_directory, **computation.save_options)
    typer.echo(f"{result!r}\nReport: {output_directory / 'report.html'}")
    raise typer.Exit(_EXIT_VERIFIED if result.verified else _EXIT_NOT_VERIFIED)


def _prefix_errors_with(file: Path, function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `function` so that the message of an `InputError` starts with the path of the problem file."""

    def call_function(**options: Any) -> Any:
        with prefix_errors(str(file)):
            return function(**options)

    return call_function


def _parse_assignments(assignments: list[str]) -> dict[str, float]:
    values = {}
    for assignment in assignments:
        name, _, value = (part.strip() for part in assignment.partition("="))
        if name in values:
            raise InputError(f"--set: {name} is given twice; keep one")
        try:
            values[name] = float(value)
        except ValueError:
            raise InputError(f"--set {assignment}: write a name and a number, as in --set k=2.5") from None
    return values


def _get_default_directory(file: Path, command: str) -> Path:
    problem_name = file.resolve().parent.name if file.stem == "problem" else file.stem
    return Path(f"{problem_name}-{_DIRECTORY_SUFFIX_BY_COMMAND[command]}")


def _validate_output(output_directory: Path, command: str, source: ProblemSource) -> None:
    from probpde.io.outputs.ownership import validate_output_directory
    from probpde.io.outputs.provenance import Origin

    validate_output_directory(output_directory, Origin(command, source))


def _report_checkpoint(output_directory: Path, *, resume: bool) -> None:
    """Print a note if `--resume` finds no checkpoint, or if there is one and `--resume` was not given."""
    has_checkpoint = (output_directory / CHECKPOINT).exists()
    if resume and not has_checkpoint:
        note = f"there is no checkpoint in {output_directory}, so this run starts from the beginning"
    elif has_checkpoint and not resume:
        note = f"this run will replace an unfinished one in {output_directory}; add --resume to continue that one"
    else:
        return
    typer.echo(f"note: {note}", err=True)


@contextmanager
def _exit_on_error() -> Iterator[None]:
    try:
        yield
    except (InputError, UnresolvedError) as error:
        typer.echo(f"error: {error}", err=True)
        raise typer.Exit(_EXIT_INVALID_INPUT if isinstance(error, InputError) else _EXIT_NOT_VERIFIED) from None


@contextmanager
def _exit_on_interrupt(output_directory: Path) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        hint = " To go on, add --resume." if (output_directory / CHECKPOINT).exists() else ""
        typer.echo(f"Interrupted.{hint}", err=True)
        raise typer.Exit(_EXIT_INTERRUPTED) from None


@contextmanager
def _show_progress() -> Iterator[ProgressCallback]:
    if not sys.stderr.isatty():
        # Rich would print nothing, but its import and its refresh thread would still take time.
        yield lambda _: None
        return
    from rich.console import Console
    from rich.text import Text

    # The default spinner is made of Braille characters, which few encodings have.
    with Console(stderr=True).status("Starting", spinner="line") as status:
        yield lambda message: status.update(Text(message))
