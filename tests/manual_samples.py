"""Where the manual's code samples are."""

import re
from pathlib import Path

ROOT = Path(__file__).parent.parent
SAMPLE = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
RECIPES = ROOT / "docs" / "recipes.md"
ALGORITHMS_HEADING = "\n## Algorithms\n"
