"""The text of a plan."""

import collections
import textwrap

from numkv.compression.snapkv import SnapKV
from numkv.models.footprint import Load, blocks_for, bytes_by_layer, layout_of
from numkv.models.layers import AttentionLayer, Layer, SharedLayer, state_of
from numkv.models.sizing import BY_TOKEN, Request, as_dtype

PREFIXES = "KMGTP"
_WIDTH = 80


def report(request: Request, name: str | None, compression: SnapKV | None, load: Load) -> str:
    """`name` is the format that holds `load`, or None if none does."""
    shown = name or request.smallest
    load = request.chunked(shown, load)
    question = f"{load.sequences:,} x {request.load.tokens:,} tokens of a {request.model.dtype} model"
    paragraphs = [_refuse(request) if name is None else _advise(request, name, compression, load)]
    if request.model.heads is not None:
        paragraphs.append(_advise_on_speed(request))
    tables = _by_kind(request, shown, load), _by_format(request)
    filled = (textwrap.fill(each, _WIDTH) for each in paragraphs)
    return "\n\n".join([f"{question}, in {_show_bytes(request.memory)}", *tables, *filled])


def _show_bytes(count: int) -> str:
    power = min(max(count.bit_length() - 1, 0) // 10, len(PREFIXES))
    return f"{count / 1024**power:.2f} {PREFIXES[power - 1]}iB" if power else f"{count} B"


def _kind(layer: Layer) -> str:
    if not isinstance(layer, AttentionLayer):
        return "an earlier layer's keys" if isinstance(layer, SharedLayer) else "nothing"
    span = f"a window of {layer.sliding_window:,}" if layer.sliding_window else "every token"
    if layer.latent:
        return f"{span}: one latent key of {layer.head_dim}"
    values = f" and {layer.value_dim}" if layer.value_dim else ""
    return f"{span}: {layer.num_kv_heads} KV head{'s' * (layer.num_kv_heads > 1)} of {layer.head_dim}{values}"


def _by_kind(request: Request, name: str, load: Load) -> str:
    """A layer that has both keys and a state is in two rows."""
    sizes = collections.defaultdict(list)
    for layer, (keys, states) in zip(request.layers, bytes_by_layer(request.layouts[name], load), strict=True):
        if isinstance(layer, AttentionLayer) or not states:
            sizes[_kind(layer)].append(keys)
        if state := state_of(layer):
            sizes[f"a state of {_show_bytes(state.nbytes)}"].append(states)
    rows = [(f"{len(each):,}", kind, _show_bytes(sum(each))) for kind, each in sizes.items()]
    return "\n".join("{:>6}  {:<45}{:>15}".format(*row) for row in [("layers", "each holds", f"in {name}"), *rows])


def _by_format(request: Request) -> str:
    rows = [("format", "bytes a token", "needs", "room a sequence", "decode speed")]
    for name, layout in request.layouts.items():
        room = "any" if (tokens := request.room(name)) is None else f"{tokens:,}"
        needs = _show_bytes(request.nbytes(name))
        rows.append((name, f"{layout.token_bytes:,}", needs, room, f"{request.speed(name):.1f}"))
    return "\n".join("{:<12}{:>14}{:>12}{:>17}{:>14}".format(*row) for row in rows)


def _refuse(request: Request) -> str:
    remedy = "Give it more memory, or fewer tokens or sequences."
    if not request.can_compress:
        why = "no layer has full attention to compress" if request.layered else "sliding windows rule out compression"
    elif request.layered and request.nbytes(request.smallest, request.compressed(0)) > request.memory:
        why = "a prompt must be held whole before it is compressed"
        remedy += " NumKVCache holds only one of its layers whole." * (not request.is_latent)
    else:
        why = "compression would leave too little"
    return f"Nothing fits, and {why}. {remedy}"


def _advise(request: Request, name: str, compression: SnapKV | None, load: Load) -> str:
    size = (
        f"max_bytes={request.nbytes(name, load)}" if request.layered else f"num_blocks={request.num_blocks(name, load)}"
    )
    use = f"Use dtype={as_dtype(name)!r}, {size}"
    if compression is None:
        advice = f"{use}: the most exact format that fits."
    else:
        spare = (load.kept or load.tokens) - compression.budget
        advice = (
            f"No format fits uncompressed. {use}, compression=SnapKV({compression.budget}), which keeps "
            f"{compression.budget / request.load.tokens:.0%} and leaves room for {spare:,} new tokens."
        )
    layout = request.layouts[name]
    windows = [group.window for group in layout.groups if group.window]
    if request.layered:
        advice += " Give them to KVCache.from_config."
        if layout.block_size != layout_of(request.layers, as_dtype(name)).block_size:
            advice += f" Add block_size={layout.block_size}."
        advice += " Step one prompt at a time, since it is whole until it is compressed." * (compression is not None)
        advice += f" A step may then add up to {load.chunk:,} tokens to a sequence." * bool(windows)
        advice += " If the cache warns of a large key channel, this format will not do." * (name in BY_TOKEN)
    elif windows:
        advice += f" Give sliding_window={windows[0]}, and add blocks for the new tokens of a prefill step."
    elif compression is not None:
        prompt = blocks_for(request.load.tokens, layout.block_size)
        advice += f" KVCache needs {prompt} more blocks to hold a prompt until it is compressed."
    return advice


def _advise_on_speed(request: Request) -> str:
    return (
        f"H/G is {request.group:g}: the fewer query heads share a KV head, the more quantising speeds up decode. "
        "The speeds are of attention alone, against a 16-bit cache, "
        f"as measured with H/G = {request.measured_group} and heads of 128 on two cores with AVX-512."
    )
