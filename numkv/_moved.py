"""Modules under their earlier names, by which old pickles find their classes."""

import sys

from numkv.compression import snapkv
from numkv.core import errors, formats, layouts
from numkv.models import planner
from numkv.paged import batch, cache, storage
from numkv.reference import _policies

_MODULES = {
    "_reference_policies": _policies,
    "batch": batch,
    "cache": cache,
    "errors": errors,
    "formats": formats,
    "layouts": layouts,
    "storage": storage,
    "sequences.planner": planner,
    "sequences.snapkv": snapkv,
    "cuda.driver": errors,
}

sys.modules.update({f"numkv.{name}": module for name, module in _MODULES.items()})
vars(sys.modules["numkv"])["errors"] = errors
