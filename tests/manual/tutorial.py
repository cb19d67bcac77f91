"""Run docs/tutorial.md as it is written, with the programs beside this Python.

`python tests/manual/tutorial.py --update` puts today's figures into the page.
"""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs/tutorial.md"


def without_figures(line):
    return " ".join(re.sub(r"\d[\d,.]*(e[-+]\d+)?", "0", line).split())


def with_real_output(page, folder):
    """Each line that the page shows must be printed, in order, but for its figures."""
    for code, name in re.findall(r"```python\n(# (\S+)\n.*?)```", page, re.DOTALL):
        (folder / name).write_text(code, encoding="utf-8")
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}

    def rerun(block):
        lines, printed = [], iter(())
        for line in block[1].splitlines():
            if line.startswith("$ "):
                done = subprocess.run(
                    line[2:], shell=True, cwd=folder, env=environment, capture_output=True, encoding="utf-8"
                )
                assert done.returncode == 0, f"{line}\n{done.stderr}"
                printed = iter(done.stdout.splitlines())
            elif line != "...":
                found = next(
                    (each for each in printed if without_figures(each) == without_figures(line)), None
                )
                assert found is not None, f"not printed: {line}\n{done.stdout}"
                line = found.rstrip()
            lines.append(line)
        return "\n".join(["```console", *lines, "```"])

    return re.sub(r"```console\n(.*?)```", rerun, page, flags=re.DOTALL)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        current = with_real_output(PAGE.read_text(encoding="utf-8"), Path(scratch))
    if "--update" in sys.argv:
        PAGE.write_text(current, encoding="utf-8")
    print("The tutorial runs as written.")
