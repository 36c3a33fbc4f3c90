"""Draws the README's picture from a run of ant_ppo: python -m benchmarks.picture RUN_DIR."""

from __future__ import annotations

import base64
import io
import sys

import numpy as np
from PIL import Image

import jaxrl_gpu as jrl
from benchmarks.runs import ROOT
from jaxrl_gpu.report.charts import Curve, svg
from jaxrl_gpu.report.video import Film
from jaxrl_gpu.storage import saved


def main(run_dir: str) -> None:
    *_, frame = Film(jrl.load_policy(run_dir), saved.load_task(run_dir, False), seconds=3, fps=2)
    Image.fromarray(frame).save(file := io.BytesIO(), "JPEG", quality=80)
    rows = [row for row in saved.locate(run_dir)[0].rows.read() if "eval/return" in row]
    x, y = np.array([(row["seconds"], row["eval/return"]) for row in rows]).T
    curve = svg(
        "Return", "seconds since the command started", [Curve("Return", 0, x, np.stack([y] * 3))]
    )
    (ROOT / "docs/ant.svg").write_text(
        '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 790 250" font-family="sans-serif" '
        'font-size="12"><rect width="790" height="250" fill="white"/><image width="333" height="250" '
        f'href="data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"/>'
        + curve.replace("<svg", '<svg x="350" width="440" height="250"', 1)
        + '<text x="414" y="28">Evaluation return</text></svg>\n'
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
