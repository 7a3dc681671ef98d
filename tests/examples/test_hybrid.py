"""examples/hybrid.py."""

import re
import runpy
from pathlib import Path

import numpy as np

ROOT = Path(__file__).parents[2]
EXAMPLE = runpy.run_path(str(ROOT / "examples" / "hybrid.py"))


def test_it_prints_the_hits_that_the_manual_shows(capsys):
    EXAMPLE["main"]()
    table = capsys.readouterr().out.partition("\n\n")[0]
    assert re.findall(r"\| \d+ \| (\d+) \|", table) == ["0", "0", "176", "240"]
    assert table in (ROOT / "docs" / "layers.md").read_text("utf-8")


def test_sequences_that_step_together_in_chunks_get_the_logits_that_each_gets_alone(rng):
    model, kv, prompts = EXAMPLE["Model"](), EXAMPLE["new_cache"](), dict(enumerate(rng.integers(256, size=(2, 70))))
    for seq, prompt in prompts.items():
        kv.add(seq, prompt)
    model.forward(kv, {0: prompts[0][:50], 1: prompts[1][:1]})
    together = model.forward(kv, {0: prompts[0][50:], 1: prompts[1][1:]})
    for seq, prompt in prompts.items():
        alone = EXAMPLE["new_cache"]()
        alone.add(seq, prompt)
        np.testing.assert_allclose(together[seq], model.forward(alone, {seq: prompt})[0], atol=1e-3)
