"""Run every bundled example, and keep one figure of each report for docs/first-steps/gallery.md.

python tools/make_gallery.py [OUTPUT_DIRECTORY [NAME ...]]
"""

import base64
import io
import sys
import tempfile
from pathlib import Path

from bs4 import BeautifulSoup
from PIL import Image

import probpde
from probpde.io.inputs import examples

FIGURES_DIRECTORY = Path(__file__).parents[1] / "docs" / "figures"
# The gallery shows the solution of these examples, and for the others the first of `PREFERRED_FIGURES` that exists.
SOLUTION_EXAMPLES = {"aquifer", "heatsink", "ignition"}
PREFERRED_FIGURES = ["Unknown functions", "Fit", "Solution"]


def extract_figure(name, report_path):
    report = BeautifulSoup(report_path.read_text(encoding="utf-8"), "html.parser")
    encoded_figures = {image["alt"]: image["src"].partition(",")[2] for image in report.find_all("img")}
    titles = ["Solution", *PREFERRED_FIGURES] if name in SOLUTION_EXAMPLES else PREFERRED_FIGURES
    title = next(title for title in titles if title in encoded_figures)
    return Image.open(io.BytesIO(base64.b64decode(encoded_figures[title])))


def main(output_directory, names):
    for name in names or examples.read_titles():
        example_directory = output_directory / name
        problem = probpde.load(examples.copy_example(name, example_directory))
        run_command = getattr(probpde, examples.get_command(name))
        run_command(problem).save(example_directory)
        image = extract_figure(name, example_directory / "report.html")
        image.convert("RGB").quantize(128).save(FIGURES_DIRECTORY / f"{name}.png", optimize=True)
        print(name, flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as default_directory:
        main(Path(sys.argv[1] if len(sys.argv) > 1 else default_directory), sys.argv[2:])
