"""Redraw the README's picture from the real output: python docs/draw_report.py"""

import io
import os
import subprocess
import sys
from pathlib import Path

from rich.console import Console
from rich.text import Text

DOCS = Path(__file__).parent
SCENARIO = DOCS.parent / "examples/scenarios/dataset-cache-six-ranks"
ARGUMENTS = ["--config", "job.yaml", "--machine", "machine.yaml"]

# rich's own template loads a web font.
TEMPLATE = """<svg viewBox="0 0 {width} {height}" xmlns="http://www.w3.org/2000/svg" xml:space="preserve">
<style>
.{unique_id}-matrix {{ font: {char_height}px "DejaVu Sans Mono", Menlo, Consolas, monospace; }}
{styles}
</style>
<defs>{lines}</defs>
{chrome}
<g transform="translate({terminal_x}, {terminal_y})" class="{unique_id}-matrix">{matrix}</g>
</svg>
"""

environment = os.environ | {"FORCE_COLOR": "1", "NO_COLOR": "", "COLUMNS": "80", "TERM": "xterm", "LC_ALL": "C.UTF-8"}
command = [sys.executable, "-m", "preflight", *ARGUMENTS]
output = subprocess.run(command, cwd=SCENARIO, env=environment, capture_output=True, text=True).stdout
console = Console(record=True, width=80, file=io.StringIO())
console.print(
    Text.from_ansi(f"$ cd {SCENARIO.relative_to(DOCS.parent)}\n$ preflight {' '.join(ARGUMENTS)}\n{output.rstrip()}")
)
console.save_svg(str(DOCS / "report.svg"), title="", code_format=TEMPLATE, unique_id="report")
