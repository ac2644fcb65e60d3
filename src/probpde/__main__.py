"""The entry point of the `probpde` command, with the settings that apply to its whole process."""

import gc
import os

from probpde.cli import app


def main() -> None:
    # BLAS would otherwise start threads that are never used.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Imports create about a million objects that live until exit. The garbage collector need not scan them while they
    # are created (the threshold), nor at exit (the freeze).
    gc.set_threshold(50_000)
    try:
        app(prog_name="probpde")
    finally:
        gc.freeze()


if __name__ == "__main__":
    main()
