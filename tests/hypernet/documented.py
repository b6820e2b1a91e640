"""The third hypernetwork, exactly as docs/hypernetworks.md prints it."""

import re
import sys
from functools import cache
from pathlib import Path
from types import ModuleType

PAGE = Path(__file__).parents[2] / "docs" / "hypernetworks.md"


def extract_code_block(language):
    section = PAGE.read_text(encoding="utf-8").partition("## Adding your own\n")[2]
    return re.search(f"```{language}\n(.*?)```", section, re.DOTALL)[1]


@cache
def load_mean_hypernet():
    module = sys.modules["mean_hypernet"] = ModuleType("mean_hypernet")
    exec(extract_code_block("python"), vars(module))
    return module.MeanHypernet
