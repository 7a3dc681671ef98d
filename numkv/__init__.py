"""The KV-cache layer of LLM inference: checked writes and fast paged attention for NumPy.

The public API is what `__all__` lists. Every other module is private and may change.
"""

from numkv import _moved, reference  # noqa: F401
from numkv.cli.info import show_config
from numkv.compression.eviction import Eviction
from numkv.compression.scorers import KeyDiff, Recent
from numkv.compression.snapkv import SnapKV
from numkv.core.errors import (
    BackendUnavailableError,
    BoundsError,
    DeviceError,
    DTypeError,
    FormatError,
    InvalidArgumentError,
    NumKVError,
    OutOfBlocksError,
    OutOfMemoryError,
    OverlapError,
    ShapeError,
)
from numkv.models.config import layers_of
from numkv.models.layers import AttentionLayer, SharedLayer, StateLayer
from numkv.models.planner import plan_cache
from numkv.ops.attention import attention, attention_mass, paged_attention
from numkv.ops.blocks import copy_blocks
from numkv.ops.merge import merge_attention
from numkv.ops.rope import apply_rope
from numkv.ops.rope_tables import rope_tables
from numkv.ops.shard import shard_heads
from numkv.ops.threads import get_num_threads, set_num_threads
from numkv.ops.write import kv_cache_update, read_kv, reshape_and_cache, write_kv
from numkv.paged.batch import Batch
from numkv.paged.cache import PagedCache
from numkv.sequences.dynamic import DynamicCache
from numkv.sequences.kvcache import KVCache
from numkv.sequences.scheduler import Scheduler
from numkv.sequences.store.prefix_store import PrefixStore

__version__ = "0.1.0"

__all__ = [
    "AttentionLayer",
    "BackendUnavailableError",
    "Batch",
    "BoundsError",
    "DTypeError",
    "DeviceError",
    "DynamicCache",
    "Eviction",
    "FormatError",
    "InvalidArgumentError",
    "KVCache",
    "KeyDiff",
    "NumKVError",
    "OutOfBlocksError",
    "OutOfMemoryError",
    "OverlapError",
    "PagedCache",
    "PrefixStore",
    "Recent",
    "Scheduler",
    "ShapeError",
    "SharedLayer",
    "SnapKV",
    "StateLayer",
    "apply_rope",
    "attention",
    "attention_mass",
    "copy_blocks",
    "get_num_threads",
    "kv_cache_update",
    "layers_of",
    "merge_attention",
    "paged_attention",
    "plan_cache",
    "read_kv",
    "reference",
    "reshape_and_cache",
    "rope_tables",
    "set_num_threads",
    "shard_heads",
    "show_config",
    "write_kv",
]
