"""`python -m numkv plan`: print what `plan_cache` finds."""

import sys
from typing import Any

from numkv.core.errors import InvalidArgumentError
from numkv.models.planner import plan_cache


def main(**arguments: Any) -> int:
    """The status is 1 if nothing fits, and 2 for a bad argument."""
    try:
        plan = plan_cache(**arguments, layered=True)
    except InvalidArgumentError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    print(plan)
    return int(plan.dtype is None)
