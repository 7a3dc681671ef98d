#!/usr/bin/env python3
"""Print constraints for pip: the oldest versions of the dependencies, and of those of any extras that are named."""

import re
import sys
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parent.parent / "pyproject.toml").read_text("utf-8"))["project"]
extras = [each for extra in sys.argv[1:] for each in project["optional-dependencies"][extra]]
for requirement in project["dependencies"] + extras:
    print(re.sub(r"\[.*\]", "", requirement).replace(">=", "=="))
