"""A cache beside a plain account of what it should hold, for formats that round and for calls that move tokens.

A key follows from its token's mark and is rotated by its position, as a model's is. Every step's attention is compared
with float64 attention to what `read` gave before it.
"""

import io
import zlib

import numpy as np

import numkv
from numkv import AttentionLayer
from numkv.dispatch import backends
from support.hybrids import inputs, source_of
from support.sequences import assert_accounted, on_host

ROPE = numkv.rope_tables(8, 4096, theta=100.0)
# The relative error of a sequence's keys or values, which may have been rounded again.
ERRORS = {"float32": 1e-5, "float16": 3e-3, "int8": 0.02, "int4": 0.2, "int8_channel": 0.03, "int4_channel": 0.25}


def rotated(layer, tokens, positions):
    tokens, part = tokens.copy(), slice(-8, None) if layer.latent else slice(8)
    tokens[..., part] = numkv.reference.apply_rope(tokens[..., part], positions, *ROPE)
    return tokens


def depths_of(parents):
    depths = []
    for parent in parents:
        depths.append(0 if parent < 0 else depths[parent] + 1)
    return depths


def path_to(parents, last):
    return [] if last is None or last < 0 else [*path_to(parents, parents[last]), last]


def attention(query, key, value, visible, sinks=None):
    """One KV head's: `[T, heads, D]` to `[L, D]`. Returns the output, and the weights `[T, heads, L]`."""
    scores = np.where(visible[:, None], query.astype(np.float64) @ key.T / np.sqrt(key.shape[1]), -np.inf)
    weights = np.exp(scores)
    weights /= weights.sum(axis=2, keepdims=True) + (0 if sinks is None else np.exp(sinks)[:, None])
    return weights @ value, weights


class Twin:
    def __init__(self, kv, dtype, layers=None, device="cpu"):
        self.kv, self.dtype, self.layers, self.put = kv, dtype, layers or kv.layers, backends[device].from_host
        self.marks, self._secrets = {}, 0
        self.moved = {}  # for each sequence, the positions from which a drop moved tokens that it still has
        self.storing = [at for at, layer in enumerate(self.layers) if isinstance(layer, AttentionLayer)]

    def _after(self, mark, token, is_private):
        """What must never be served as a prefix gets marks that no prompt has."""
        self._secrets += is_private
        return zlib.crc32(b"%d,%d" % (token, is_private and self._secrets), mark)

    def add(self, seq, prompt):
        self.marks[seq], self.moved[seq] = [], []
        expected = self.kv.match(prompt)
        for token in prompt[: (hit := self.kv.add(seq, prompt))]:
            self.marks[seq].append(self._after([0, *self.marks[seq]][-1], token, False))
        assert hit == expected
        return hit

    def copy(self, seq, new_seq):
        self.marks[new_seq], self.moved[new_seq] = self.marks[seq][:], self.moved[seq][:]

    def fork(self, seq, new_seq):
        self.kv.fork(seq, new_seq)
        self.copy(seq, new_seq)

    def free(self, seq):
        self.kv.free(seq)
        del self.marks[seq]

    def truncate(self, seq, length):
        self.kv.truncate(seq, length)
        del self.marks[seq][length:]
        self.moved[seq] = [at for at in self.moved[seq] if at < length]

    def keep(self, seq, indices):
        before = {at: self.kv.positions(seq, at) for at, each in enumerate(indices) if each is not None}
        self.kv.keep(seq, indices)
        for at, heads in before.items():
            for head, positions in enumerate(self.kv.positions(seq, at)):
                assert positions.tolist() == heads[head][list(indices[at][head])].tolist()

    def drop(self, seq, start, stop):
        self.kv.drop(seq, start, stop, rope=ROPE)
        del self.marks[seq][start:stop]
        self.moved[seq] = [at for at in self.moved[seq] + [start] * (start < stop) if at < len(self.marks[seq])]

    def saved(self, seq):
        self.kv.save(seq, file := io.BytesIO())
        return io.BytesIO(file.getvalue())

    def _tokens(self, marked, positions, index):
        query, key, value = inputs(self.layers, marked, index)
        layer = self.layers[source_of(self.layers, index)]
        return rotated(layer, query, positions), None if key is None else rotated(layer, key, positions), value

    def read(self, seq, index):
        """For each head: positions, keys and values."""
        positions = self.kv.positions(seq, index)
        return [(own, *map(on_host, self.kv.read(seq, index, head=head))) for head, own in enumerate(positions)]

    def step(self, tokens, parents=None, accepted=None, checks_mass=False, sinks=False):
        kv, parents, marked, positions = self.kv, parents or {}, {}, []
        trees = {seq: parents.get(seq, range(-1, len(own) - 1)) for seq, own in tokens.items()}
        for seq, own in tokens.items():
            is_private = bool(self.moved[seq]) or any(len(each) < kv.length(seq) for each in self._full_positions(seq))
            marked[seq] = []
            for token, parent in zip(own, trees[seq], strict=True):
                last = marked[seq][parent] if parent >= 0 else [0, *self.marks[seq]][-1]
                marked[seq].append(self._after(last, token, is_private))
            positions += [kv.length(seq) + depth for depth in depths_of(trees[seq])]
        before = {(seq, at): self.read(seq, at) for seq in tokens for at in self.storing}
        every, results = [mark for own in marked.values() for mark in own], {}
        with kv.step(tokens, parents) as step:
            assert step.positions.tolist() == positions
            for index in (at for at in range(len(self.layers)) if source_of(self.layers, at) is not None):
                arrays = [None if x is None else self.put(x) for x in self._tokens(every, positions, index)]
                options = {"sinks": np.linspace(0, 2, arrays[0].shape[1])} if sinks else {}
                results[index] = [arrays[0], options, on_host(step.attend(index, *arrays, **options)), None]
                # Asked later, the mass of a long step's earlier layers comes from rounded keys: 8 bits must do.
                for at in [index] if self.dtype == "int4_channel" else results if index == len(self.layers) - 1 else ():
                    if checks_mass:
                        results[at][3] = on_host(step.attention_mass(at, results[at][0], **results[at][1]))
            for seq in parents:
                step.accept(seq, accepted[seq])
        start = 0
        for number, (seq, own) in enumerate(marked.items()):
            rows = slice(start, start := start + len(own))
            for index, (_, options, out, mass) in results.items():
                held = before[seq, source_of(self.layers, index)]
                mass = None if mass is None else mass[number]
                self._check(index, held, own, positions[rows], trees[seq], out[rows], mass, options.get("sinks"))
            self.marks[seq] += [
                own[at] for at in path_to(trees[seq], accepted[seq] if seq in parents else len(own) - 1)
            ]

    def _full_positions(self, seq):
        return [
            each for at in self.storing if not self.layers[at].sliding_window for each in self.kv.positions(seq, at)
        ]

    def _check(self, index, held, marked, positions, tree, out, mass, sinks):
        layer, dtype = self.layers[source := source_of(self.layers, index)], self._dtype(source)
        query, (_, key, value) = self._tokens(marked, positions, index)[0], self._tokens(marked, positions, source)
        value = key[..., : layer.value_dim] if layer.latent else value
        sees = np.array([np.isin(np.arange(len(tree)), path_to(tree, at)) for at in range(len(tree))])
        # The account has the step's own tokens unrounded.
        bound = {"float32": 2e-5, "int8": 0.03, "int4": 0.3}.get(dtype, 8e-3)
        for head, (old, keys, values) in enumerate(held):
            visible = np.hstack([np.ones((len(tree), len(old)), bool), sees])
            visible &= np.append(old, positions) > np.array(positions)[:, None] - (layer.sliding_window or 2**40)
            own = slice(2 * head, 2 * head + 2)
            keys, values = np.vstack([keys, key[:, head]]), np.vstack([values, value[:, head]])
            expected, weights = attention(query[:, own], keys, values, visible, None if sinks is None else sinks[own])
            assert np.linalg.norm(out[:, own] - expected) <= bound * np.linalg.norm(expected)
            if mass is not None:
                expected = np.pad(weights.sum(axis=(0, 1)), (0, mass.shape[1] - len(keys)))
                assert np.linalg.norm(mass[head] - expected) <= bound * np.linalg.norm(expected)

    def _dtype(self, index):
        return self.layers[index].dtype or self.dtype

    def error(self, seq, index):
        """The relative error of the keys, or of the values if that is larger."""
        layer, sums = self.layers[index], np.zeros((2, 2))
        for head, (positions, *found) in enumerate(self.read(seq, index)):
            _, key, value = self._tokens([self.marks[seq][at] for at in positions], positions, index)
            for side, wanted in enumerate([key, key[..., : layer.value_dim] if layer.latent else value]):
                sums[side] += np.square(found[side] - wanted[:, head]).sum(), np.square(wanted[:, head]).sum()
        return np.sqrt(sums[:, 0] / np.maximum(sums[:, 1], 1e-30)).max()

    def check(self):
        assert sorted(self.kv, key=str) == sorted(self.marks, key=str)
        for seq, marked in self.marks.items():
            assert self.kv.length(seq) == len(marked)
            for index in self.storing:
                assert self.error(seq, index) <= ERRORS[self._dtype(index)]
        assert_accounted(self.kv)
