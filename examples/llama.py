"""Llama and Qwen2 in NumPy, with numkv for the cache, the positions and the attention.

    pip install '.[examples]'
    python examples/llama.py
    python examples/llama.py --cache-dtype int8,int4
    python examples/llama.py --cache-blocks 12 --system "You are a patient teacher, who answers briefly and plainly."
    python examples/llama.py --store prefixes --system "$(cat examples/prose.txt)"
    python examples/llama.py --model Qwen/Qwen2.5-0.5B-Instruct "Why is the sky blue?" "Name three rivers."

Batching is continuous: requests join and leave between steps, what their prompts share is computed once, and a full
cache pre-empts the youngest. With --store, a later run loads what it can of its prompts from disk. Decoding is greedy.
Text goes to stdout; progress and speed go to stderr.
"""

import argparse
import hashlib
import json
import sys
import time
from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes  # noqa: F401  (teaches NumPy, and so safetensors, bfloat16)
import numpy as np

import numkv

try:
    from huggingface_hub import hf_hub_download, snapshot_download
    from jinja2.sandbox import ImmutableSandboxedEnvironment
    from safetensors import safe_open
    from tokenizers import Tokenizer
except ModuleNotFoundError as missing:
    sys.exit(f"error: {missing.name} is not installed; run: pip install '.[examples]'")

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_PROMPTS = [
    "What is the capital of France?",
    "Write a Python function that reverses a string.",
    "In one sentence, explain to a child why we have day and night.",
]
MODEL_FILES = ["*config.json", "tokenizer.json", "chat_template.jinja", "model*.safetensors"]
CACHE_DTYPES = (
    "float32, float16, bfloat16, float8_e4m3fn, float8_e5m2, int8, int4, int8_channel, int4_channel, "
    "or KEYS,VALUES such as int8,int4"
)
BLOCK_SIZE = 16
SPARE_BLOCKS = 4  # in a format that is scaled by channel, a block is held twice while it is rounded
STORE_BYTES = 2**32

# ---- The model


class Linear(NamedTuple):
    weight: np.ndarray  # [inputs, outputs]: for a few tokens OpenBLAS is faster on this than on the transpose
    bias: np.ndarray | None

    def __call__(self, x: np.ndarray) -> np.ndarray:
        return x @ self.weight if self.bias is None else x @ self.weight + self.bias


class Layer(NamedTuple):
    attention_norm: np.ndarray
    qkv: Linear
    output: Linear
    mlp_norm: np.ndarray
    gate_up: Linear
    down: Linear
    sliding_window: int | None


@dataclass
class Model:
    embedding: np.ndarray
    layers: list[Layer]
    final_norm: np.ndarray
    head: Linear
    num_heads: int
    num_kv_heads: int
    head_dim: int
    norm_epsilon: float
    cos: np.ndarray
    sin: np.ndarray
    end_tokens: list[int]


def rms_norm(x: np.ndarray, weight: np.ndarray, epsilon: float) -> np.ndarray:
    return x / np.sqrt(np.vecdot(x, x) / x.shape[1] + epsilon)[:, None] * weight


def silu(x: np.ndarray) -> np.ndarray:
    half = 0.5 * x
    return half + half * np.tanh(half)  # x * sigmoid(x), without an exp that can overflow


def forward(model: Model, step: Any, tokens: list[int]) -> np.ndarray:
    """Run an open step's tokens, packed with no padding, and return the states that `model.head` makes logits of."""
    keys_start, values_start = model.num_heads, model.num_heads + model.num_kv_heads
    x = model.embedding[tokens]
    for index, layer in enumerate(model.layers):
        qkv = layer.qkv(rms_norm(x, layer.attention_norm, model.norm_epsilon)).reshape(len(x), -1, model.head_dim)
        # numkv takes strided views as they are, so nothing is copied out of the fused array.
        query, key, value = qkv[:, :keys_start], qkv[:, keys_start:values_start], qkv[:, values_start:]
        query_and_key = qkv[:, :values_start]
        numkv.apply_rope(query_and_key, step.positions, model.cos, model.sin, out=query_and_key)
        attended = step.attend(index, query, key, value, sliding_window=layer.sliding_window)
        x += layer.output(attended.reshape(len(x), -1))

        gate, up = np.split(layer.gate_up(rms_norm(x, layer.mlp_norm, model.norm_epsilon)), 2, axis=1)
        x += layer.down(silu(gate) * up)
    return rms_norm(x, model.final_norm, model.norm_epsilon)


def next_logits(model: Model, kv: numkv.KVCache, chunks: dict[Hashable, list[int]]) -> np.ndarray:
    """Append a chunk of tokens to each of some sequences, and return a row of logits for each."""
    with kv.step(chunks) as step:
        states = forward(model, step, [token for chunk in chunks.values() for token in chunk])
        return model.head(states[step.last_token_indices])


def parse_dtype(dtype: str) -> str | tuple[str, ...]:
    """A format, or the keys' and the values' with a comma between."""
    return tuple(name.strip() for name in dtype.split(",")) if "," in dtype else dtype


def new_cache(model: Model, num_blocks: int, dtype: str = "float16", **options: Any) -> numkv.KVCache:
    """`options` are `KVCache`'s, such as `compression`."""
    windows = [layer.sliding_window for layer in model.layers]
    defaults = {"block_size": BLOCK_SIZE, "sliding_window": max(windows) if all(windows) else None}
    shape = len(model.layers), model.num_kv_heads, model.head_dim
    return numkv.KVCache(*shape, num_blocks=num_blocks, dtype=parse_dtype(dtype), **defaults | options)


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_SIZE)


# ---- Loading


def read_json(path: Path) -> dict[str, Any]:
    return json.loads(path.read_bytes()) if path.exists() else {}


def fetch(name: str, config_only: bool) -> Path:
    """The folder `name`, or else a local copy of that Hugging Face model."""
    if Path(name).is_dir():
        return Path(name)
    if Path(name).is_absolute() or name.startswith("."):
        sys.exit(f"error: there is no folder {name}")
    try:
        if config_only:
            return Path(hf_hub_download(name, "config.json")).parent
        return Path(snapshot_download(name, allow_patterns=MODEL_FILES))
    except (OSError, ValueError) as error:
        sys.exit(f"error: there is no folder {name}, and Hugging Face did not supply it ({type(error).__name__})")


def find_model(name: str) -> Path:
    """Check the configuration first, so that unusable weights are never downloaded."""
    config = read_json(fetch(name, config_only=True) / "config.json")
    if not config:
        sys.exit(f"error: {name} has no config.json")
    if config.get("model_type") not in ("llama", "qwen2"):
        sys.exit(f"error: {name} is a {config.get('model_type')} model, but this example runs llama and qwen2")
    if config.get("quantization_config") or config.get("hidden_act", "silu") != "silu":
        sys.exit(f"error: {name} has quantised weights or an activation other than silu, which this example lacks")
    folder = fetch(name, config_only=False)
    for pattern in ("tokenizer.json", "model*.safetensors"):
        if not any(folder.glob(pattern)):
            sys.exit(f"error: {name} has no {pattern}")
    return folder


def sliding_window(config: dict[str, Any], index: int) -> int | None:
    if kinds := config.get("layer_types"):
        slides = kinds[index] == "sliding_attention"
    else:
        slides = config.get("use_sliding_window") and index >= config["max_window_layers"]
    return config["sliding_window"] if slides else None


def load_model(folder: Path) -> Model:
    config = read_json(folder / "config.json")
    shards = [safe_open(path, "np") for path in folder.glob("model*.safetensors")]
    shard_of = {name: shard for shard in shards for name in shard.keys()}  # noqa: SIM118

    def tensor(*names: str) -> np.ndarray:
        return np.concatenate([shard_of[name].get_tensor(name) for name in names], dtype=np.float32)

    def linear(*names: str) -> Linear:
        """Several projections of one input are fused, so that one matrix product serves them all."""
        bias = tensor(*(f"{name}.bias" for name in names)) if f"{names[0]}.bias" in shard_of else None
        return Linear(tensor(*(f"{name}.weight" for name in names)).T.copy(), bias)

    def layer(index: int) -> Layer:
        at = f"model.layers.{index}"
        return Layer(
            attention_norm=tensor(f"{at}.input_layernorm.weight"),
            qkv=linear(f"{at}.self_attn.q_proj", f"{at}.self_attn.k_proj", f"{at}.self_attn.v_proj"),
            output=linear(f"{at}.self_attn.o_proj"),
            mlp_norm=tensor(f"{at}.post_attention_layernorm.weight"),
            gate_up=linear(f"{at}.mlp.gate_proj", f"{at}.mlp.up_proj"),
            down=linear(f"{at}.mlp.down_proj"),
            sliding_window=sliding_window(config, index),
        )

    num_heads = config["num_attention_heads"]
    head_dim = config.get("head_dim") or config["hidden_size"] // num_heads
    scaling = config.get("rope_scaling") or config.get("rope_parameters")  # Transformers 4 and 5
    theta = config.get("rope_theta", 10000.0)
    cos, sin = numkv.rope_tables(head_dim, config["max_position_embeddings"], theta=theta, scaling=scaling)
    end = (config | read_json(folder / "generation_config.json")).get("eos_token_id")
    tied = config.get("tie_word_embeddings")
    head = linear("model.embed_tokens" if tied else "lm_head")
    return Model(
        embedding=head.weight.T if tied else tensor("model.embed_tokens.weight"),
        layers=[layer(index) for index in range(config["num_hidden_layers"])],
        final_norm=tensor("model.norm.weight"),
        head=head,
        num_heads=num_heads,
        num_kv_heads=config.get("num_key_value_heads") or num_heads,
        head_dim=head_dim,
        norm_epsilon=config["rms_norm_eps"],
        cos=cos,
        sin=sin,
        end_tokens=[] if end is None else np.ravel(end).tolist(),
    )


def load_tokenizer(folder: Path) -> Tokenizer:
    return Tokenizer.from_file(str(folder / "tokenizer.json"))


def encode(folder: Path, tokenizer: Tokenizer, prompt: str, raw: bool, system: str | None = None) -> list[int]:
    """The prompt as a user's turn, if the model has a chat template, and otherwise as text to continue."""
    settings, file = read_json(folder / "tokenizer_config.json"), folder / "chat_template.jinja"
    template = file.read_text("utf-8") if file.exists() else settings.get("chat_template")
    if raw or not template:
        return tokenizer.encode(f"{system}\n\n{prompt}" if system else prompt).ids
    if isinstance(template, list):
        template = next(each["template"] for each in template if each["name"] == "default")
    special = {k: v["content"] if isinstance(v, dict) else v for k, v in settings.items() if k.endswith("_token")}
    jinja = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
    chat = jinja.from_string(template, special | {"strftime_now": time.strftime})
    messages = [{"role": "system", "content": system}] * bool(system) + [{"role": "user", "content": prompt}]
    text = chat.render(messages=messages, add_generation_prompt=True)
    return tokenizer.encode(text, add_special_tokens=False).ids  # the template has added them


# ---- Generating


class Step(NamedTuple):
    phase: str  # "prefill" if any of the tokens are a prompt's, or are computed again; else "decode"
    tokens: int
    seconds: float


def generate(model: Model, kv: numkv.KVCache, scheduler: numkv.Scheduler) -> Iterator[Step]:
    """Reply to every request of the scheduler, yielding after each step. More may be added meanwhile."""
    started = time.perf_counter()
    while chunks := scheduler.schedule():
        is_decode = all(chunk == request.reply[-1:] for request, chunk in chunks.items())
        for request, token in zip(chunks, next_logits(model, kv, chunks).argmax(axis=1), strict=True):
            if scheduler.is_due(request):  # and not in the middle of its prompt
                scheduler.append(request, token)
        yield Step("decode" if is_decode else "prefill", sum(map(len, chunks.values())), time.perf_counter() - started)
        started = time.perf_counter()


def transcript(tokenizer: Tokenizer, prompts: list[str], requests: list[Any]) -> str:
    """All that can be printed so far. Replies grow together, but each is shown once those before it are whole."""
    text = ""
    for prompt, request in zip(prompts, requests, strict=True):
        text += f"\n> {prompt}\n{tokenizer.decode(request.reply)}"
        if not request.finished:
            return text.rstrip("\ufffd")  # the rest of this character's bytes are in the next token
        text += "\n"
    return text


# ---- The command line


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("prompts", nargs="*", default=DEFAULT_PROMPTS, metavar="PROMPT", help="what to ask (default: three questions)")
    add("--model", default=DEFAULT_MODEL, help="a Hugging Face name or a folder (default: %(default)s)")
    add("--raw", action="store_true", help="continue the prompts as they are, without the chat template")
    add("--system", metavar="TEXT", help="a system prompt for all of them (default: the chat template's)")
    add("--new-tokens", type=int, default=128, metavar="N", help="the longest reply (default: %(default)s)")
    add("--chunk-size", type=int, default=256, metavar="N", help="prompt tokens in one step (default: %(default)s)")
    add("--cache-dtype", default="float16", metavar="DTYPE", help=f"{CACHE_DTYPES} (default: %(default)s)")
    add("--cache-blocks", type=int, metavar="N", help=f"of {BLOCK_SIZE} tokens each (default: room for every reply)")
    add("--store", metavar="FOLDER", help=f"keep up to {STORE_BYTES // 2**30} GiB of prompts there, for later runs")
    args = parser.parse_intermixed_args(argv)
    if not all(prompt.strip() for prompt in args.prompts):
        sys.exit("error: a prompt is empty")
    if args.new_tokens < 1 or args.chunk_size < 1:
        sys.exit("error: --new-tokens and --chunk-size must be at least 1")
    return args


def warm_up(model: Model, dtype: str) -> None:
    """A prefill and a decode step of one layer use all the kernels."""
    one_layer = replace(model, layers=model.layers[:1])
    scheduler = numkv.Scheduler(kv := new_cache(one_layer, blocks_for(257) + SPARE_BLOCKS, dtype))
    scheduler.add([0] * min(256, len(model.cos) - 1), max_new_tokens=2)
    list(generate(one_layer, kv, scheduler))


def open_store(folder: str, name: str, weights: Path) -> numkv.PrefixStore:
    """Keys and values depend on the weights, so a file that has changed counts as another model."""
    files = sorted(path.resolve() for path in [weights / "config.json", *weights.glob("model*.safetensors")])
    version = hashlib.sha256(ascii([(str(path), path.stat().st_mtime_ns) for path in files]).encode()).hexdigest()[:16]
    try:
        return numkv.PrefixStore(folder, max_bytes=STORE_BYTES, model=f"{Path(name).resolve().name} {version}")
    except OSError as error:
        sys.exit(f"error: --store is {folder}, which cannot be opened: {error.strerror}")


def main(argv: list[str] | None = None) -> None:
    args = parse_arguments(argv)
    folder = find_model(args.model)
    tokenizer = load_tokenizer(folder)
    prompts = [encode(folder, tokenizer, prompt, args.raw, args.system) for prompt in args.prompts]
    model = load_model(folder)
    if (longest := max(map(len, prompts))) + args.new_tokens > len(model.cos):
        sys.exit(f"error: {longest} prompt and {args.new_tokens} new tokens exceed the context of {len(model.cos)}")
    needs = [blocks_for(len(prompt) + args.new_tokens) for prompt in prompts]
    if args.cache_blocks is not None and args.cache_blocks < max(needs):
        sys.exit(f"error: --cache-blocks is {args.cache_blocks}, but one request alone may need {max(needs)}")

    store = None if args.store is None else open_store(args.store, args.model, folder)
    kv = new_cache(model, args.cache_blocks or sum(needs) + SPARE_BLOCKS, args.cache_dtype, store=store)
    print("Compiling kernels (slow only the first time, and not counted below)...", file=sys.stderr)
    warm_up(model, args.cache_dtype)
    scheduler = numkv.Scheduler(kv, chunk_size=args.chunk_size)
    requests = [scheduler.add(prompt, args.new_tokens, model.end_tokens) for prompt in prompts]
    tokens, seconds, shown = Counter(), Counter(), 0
    for step in generate(model, kv, scheduler):
        tokens[step.phase] += step.tokens
        seconds[step.phase] += step.seconds
        fresh = transcript(tokenizer, args.prompts, requests)[shown:]
        print(fresh, end="", flush=True)
        shown += len(fresh)
    print(file=sys.stderr)
    if store is not None:
        store.close()
        print(f"loaded from the store: {kv.stats().stored_hit_tokens} tokens", file=sys.stderr)
    for phase, count in tokens.items():
        print(f"{phase}: {count} tokens, {count / seconds[phase]:.1f} tokens/s", file=sys.stderr)
    print(f"pre-emptions: {sum(request.preemptions for request in requests)}\n{kv}", file=sys.stderr)


if __name__ == "__main__":
    try:
        main()
    except numkv.NumKVError as error:  # an unknown cache dtype or kind of RoPE scaling
        sys.exit(f"error: {error}")
