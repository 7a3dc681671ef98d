"""A small hybrid model in NumPy, and the prefix hits that its requests get.

    python examples/hybrid.py

The model has every kind of layer: a recurrent one, attention under a window, full attention, and attention to another
layer's keys. Its weights are random, so it needs no download, and its replies mean nothing. Each request is answered
twice: by a cache that serves all requests, and by an empty one. The replies must be equal.
"""

import numpy as np

import numkv

VOCABULARY, WIDTH, HEADS, KV_HEADS, HEAD_DIM, TAPS, WINDOW = 256, 64, 4, 2, 16, 4, 32
CHUNK, REPLY = 256, 12

RECURRENT = numkv.StateLayer(conv=((TAPS - 1, WIDTH), "float32"), memory=((WIDTH,), "float32"))
WINDOWED = numkv.AttentionLayer(KV_HEADS, HEAD_DIM, sliding_window=WINDOW)
LAYERS = [RECURRENT, WINDOWED, RECURRENT, numkv.AttentionLayer(KV_HEADS, HEAD_DIM), numkv.SharedLayer(3)]


def normalised(x: np.ndarray) -> np.ndarray:
    return x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + 1e-6)


class Model:
    def __init__(self) -> None:
        rng = np.random.default_rng(0)
        self.embedding, self.head = rng.standard_normal((2, VOCABULARY, WIDTH), np.float32)
        self.inputs = rng.standard_normal((len(LAYERS), WIDTH, 2 * WIDTH), np.float32) / WIDTH**0.5
        self.outputs = rng.standard_normal((len(LAYERS), WIDTH, WIDTH), np.float32) / WIDTH**0.5
        self.taps = rng.standard_normal((len(LAYERS), TAPS, WIDTH), np.float32)
        self.rope = numkv.rope_tables(HEAD_DIM, 4096)

    def recur(self, layer: int, x: np.ndarray, before: dict, after: dict) -> np.ndarray:
        """A short convolution and a gated memory, over one sequence's new tokens."""
        signal, gate = np.split(x, 2, axis=1)
        recent = np.concatenate([before["conv"], signal])
        mixed = sum(tap * recent[at : at + len(x)] for at, tap in enumerate(self.taps[layer]))
        memory, kept, out = before["memory"], 1 / (1 + np.exp(-gate - 2)), np.empty_like(mixed)
        for token in range(len(x)):
            out[token] = memory = kept[token] * memory + (1 - kept[token]) * mixed[token]
        after["conv"][:], after["memory"][:] = recent[1 - TAPS :], memory
        return out

    def forward(self, kv: numkv.KVCache, tokens: dict) -> np.ndarray:
        """The logits of each sequence's last token."""
        with kv.step(tokens) as step:
            hidden = self.embedding[np.concatenate(list(tokens.values()))]
            for layer, kind in enumerate(LAYERS):
                x = normalised(hidden) @ self.inputs[layer]
                if isinstance(kind, numkv.StateLayer):
                    parts = zip(tokens, np.split(x, step.last_token_indices[:-1] + 1), strict=True)
                    out = np.concatenate([self.recur(layer, own, *step.state(layer, seq)) for seq, own in parts])
                else:
                    q, k, v = np.split(x.reshape(len(x), -1, HEAD_DIM), [HEADS, HEADS + KV_HEADS], axis=1)
                    q, k = (numkv.apply_rope(each, step.positions, *self.rope) for each in (q, k))
                    out = step.attend(layer, q) if isinstance(kind, numkv.SharedLayer) else step.attend(layer, q, k, v)
                hidden = hidden + out.reshape(len(x), WIDTH) @ self.outputs[layer]
            return normalised(hidden[step.last_token_indices]) @ self.head.T


def answer(model: Model, kv: numkv.KVCache, prompt: list[int]) -> tuple[int, list[int], list[int]]:
    """The prompt's hit, where its chunks ended, and the reply."""
    hit, ends = kv.add("request", prompt), []
    while chunk := kv.next_chunk("request", CHUNK):
        logits = model.forward(kv, {"request": chunk})
        ends.append(kv.length("request"))
    reply = [int(logits.argmax())]
    while len(reply) < REPLY:
        reply.append(int(model.forward(kv, {"request": reply[-1:]}).argmax()))
    kv.free("request")
    return hit, ends, reply


def new_cache() -> numkv.KVCache:
    return numkv.KVCache.from_layers(LAYERS, max_bytes=2**20, dtype="float32")


def main() -> None:
    model, kv = Model(), new_cache()
    system = list(
        b"You are a careful librarian. Answer in one sentence, and name the shelf where the book stands. " * 2
    )

    def serve(name: str, prompt: list[int]) -> list[int]:
        hit, ends, reply = answer(model, kv, prompt)
        if reply != answer(model, new_cache(), prompt)[2]:
            raise SystemExit(f"{name}: the reply differs from that of an empty cache")
        print(f"| {name} | {len(prompt)} | {hit} | {', '.join(map(str, ends))} |")
        return prompt + reply

    print("| request | prompt | hit | its chunks ended at |\n|---|--:|--:|---|")
    chat = serve("first user", system + list(b"Which book explains why the tides come twice a day?"))
    serve("second user", system + list(b"Do you have anything on the keeping of bees?"))
    serve("third user", system + list(b"I am looking for a grammar of Old Norse."))
    serve("first user, next turn", chat + list(b"Is there a shorter one?"))
    print(f"\n{kv}")


if __name__ == "__main__":
    main()
