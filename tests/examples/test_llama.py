"""examples/llama.py must give the greedy tokens that Transformers gives."""

import json
import os
import re
import subprocess
import sys
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import SimpleNamespace

import pytest

import numkv

for package in ("huggingface_hub", "jinja2", "safetensors"):
    pytest.importorskip(package)
tokenizers = pytest.importorskip("tokenizers")
torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

SCRIPT = Path(__file__).parents[2] / "examples" / "llama.py"
spec = spec_from_file_location("llama", SCRIPT)
llama = module_from_spec(spec)
spec.loader.exec_module(llama)

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
TINY_MODELS = {
    "qwen2": {"model_type": "qwen2", "tie_word_embeddings": True},
    "qwen2-window": {"model_type": "qwen2", "use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1},
    "qwen2-windows": {"model_type": "qwen2", "use_sliding_window": True, "sliding_window": 9, "max_window_layers": 0},
    "llama": {"model_type": "llama", "tie_word_embeddings": False, "head_dim": 32, "rope_parameters": LLAMA3_ROPE},
}


def byte_tokenizer():
    """One token for each byte, so that most characters are spread over several."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({byte: index for index, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    return tokenizer


def save_tiny_model(folder, name):
    config = transformers.AutoConfig.for_model(
        vocab_size=256,
        hidden_size=96,
        intermediate_size=128,
        num_hidden_layers=3,
        num_attention_heads=6,
        num_key_value_heads=2,
        max_position_embeddings=128,
        bos_token_id=None,
        eos_token_id=None,
        **TINY_MODELS[name],
    )
    model = transformers.AutoModelForCausalLM.from_config(config)
    torch.manual_seed(0)
    # The usual initialisation leaves biases at zero, and attention too flat to change a token.
    for parameter_name, parameter in model.named_parameters():
        torch.nn.init.normal_(parameter, mean=1.0 if "norm" in parameter_name else 0.0, std=0.2)
    model.to(torch.bfloat16).save_pretrained(folder, max_shard_size="200KB")
    byte_tokenizer().save(str(folder / "tokenizer.json"))


def rewrite_config_in_the_older_style(folder):
    config = json.loads((folder / "config.json").read_text())
    rope = config.pop("rope_parameters")
    config["rope_theta"] = rope.pop("rope_theta")
    config["rope_scaling"] = None if rope["rope_type"] == "default" else rope
    config.pop("layer_types", None)
    (folder / "config.json").write_text(json.dumps(config))


@pytest.fixture(scope="module")
def tiny_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    save_tiny_model(folder, "qwen2")
    return folder


def transformers_replies(folder, prompts, new_tokens):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    replies = []
    for prompt in prompts:
        ids = torch.tensor([prompt])
        output = model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, max_new_tokens=new_tokens)
        replies.append(output[0, len(prompt) :].tolist())
    return replies


def serve(model, kv, prompts, new_tokens, chunk_size):
    scheduler = numkv.Scheduler(kv, chunk_size=chunk_size)
    sequences = [scheduler.add(prompt, new_tokens, model.end_tokens) for prompt in prompts]
    steps = list(llama.generate(model, kv, scheduler))
    assert kv.free_blocks == kv.num_blocks
    return sequences, steps


def example_replies(folder, prompts, new_tokens, chunk_size):
    model = llama.load_model(folder)
    sequences, steps = serve(model, llama.new_cache(model, 16, "float32"), prompts, new_tokens, chunk_size)
    assert max(map(len, prompts)) > chunk_size, "no prompt was cut into chunks"
    assert any(step.tokens > chunk_size for step in steps), "no step mixed prefill with decode"
    return [sequence.reply for sequence in sequences]


@pytest.mark.model
class TestSmolLM2:
    NEW_TOKENS = 24

    @pytest.fixture(scope="class")
    @classmethod
    def folder(cls):
        return llama.find_model("HuggingFaceTB/SmolLM2-135M-Instruct")

    @pytest.fixture(scope="class")
    @classmethod
    def model(cls, folder):
        return llama.load_model(folder)

    @pytest.fixture(scope="class")
    @classmethod
    def prompts(cls, folder):
        return [llama.encode(folder, llama.load_tokenizer(folder), text, raw=False) for text in llama.DEFAULT_PROMPTS]

    @pytest.fixture(scope="class")
    @classmethod
    def expected(cls, folder, prompts):
        return transformers_replies(folder, prompts, cls.NEW_TOKENS)

    def test_the_prompts_are_those_of_transformers(self, folder, prompts, expected):
        theirs = transformers.AutoTokenizer.from_pretrained(folder)
        chats = [[{"role": "user", "content": text}] for text in llama.DEFAULT_PROMPTS]
        assert prompts == theirs.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
        assert len({len(prompt) for prompt in prompts}) == 3
        assert expected[0][-1] == theirs.eos_token_id
        assert "Paris" in theirs.decode(expected[0])

    def test_without_prefix_hits_it_gives_the_tokens_of_transformers(self, model, prompts, expected):
        kv = llama.new_cache(model, 16, "float32", prefix_caching=False)
        sequences, steps = serve(model, kv, prompts, self.NEW_TOKENS, chunk_size=20)
        assert [sequence.reply for sequence in sequences] == expected
        assert any(step.tokens > 20 for step in steps), "no step mixed prefill with decode"

    def test_prefix_hits_and_preemption_change_no_token(self, model, prompts, expected):
        kv = llama.new_cache(model, 5, "float32")
        sequences, _ = serve(model, kv, prompts, self.NEW_TOKENS, chunk_size=64)
        assert [sequence.reply for sequence in sequences] == expected
        assert any(sequence.preemptions for sequence in sequences)
        assert kv.stats().hit_tokens > 2 * 16, "the pre-empted sequence found no more than the system prompt"

    def test_forks_rejected_drafts_and_files_change_no_token(self, model, prompts, expected, tmp_path):
        kv, other = llama.new_cache(model, 16, "float32"), llama.new_cache(model, 32, "float32", block_size=5)
        kv.add("system", prompts[0][:23])
        llama.next_logits(model, kv, {"system": [*prompts[0][:23], 1, 2, 3]})
        kv.truncate("system", 23)
        assert prompts[1][:23] == prompts[2][:23] == prompts[0][:23]
        chunks, replies = {seq: prompts[seq][23:] for seq in (1, 2)}, []
        for seq in chunks:
            kv.fork("system", seq)
        for count in range(10):
            if count == 4:
                for seq in chunks:
                    kv.save(seq, tmp_path / "saved")
                    other.load(seq, tmp_path / "saved")
                kv = other
            replies.append(llama.next_logits(model, kv, chunks).argmax(axis=1).tolist())
            chunks = {seq: [token] for seq, token in zip(chunks, replies[-1], strict=True)}
        assert [list(reply) for reply in zip(*replies, strict=True)] == [reply[:10] for reply in expected[1:]]


def test_requests_join_share_a_prefix_and_give_way(tiny_folder, rng):
    model, system = llama.load_model(tiny_folder), rng.integers(256, size=32).tolist()
    prompts = [system + rng.integers(256, size=length).tolist() for length in (1, 20, 5, 14, 9)]
    expected = transformers_replies(tiny_folder, prompts, new_tokens=20)
    for num_blocks in 32, 8, 5:
        scheduler = numkv.Scheduler(kv := llama.new_cache(model, num_blocks, "float32"), chunk_size=13)
        sequences, computed = [scheduler.add(prompt, 20) for prompt in prompts[:2]], 0
        for index, step in enumerate(llama.generate(model, kv, scheduler)):
            computed += step.tokens
            if len(sequences) < len(prompts) and index % 5 == 4:
                sequences.append(scheduler.add(prompts[len(sequences)], 20))
        assert [sequence.reply for sequence in sequences] == expected
        assert any(sequence.preemptions for sequence in sequences) == (num_blocks < 32)
        if num_blocks == 32:
            assert computed == len(system) + sum(len(prompt) - len(system) + 19 for prompt in prompts)


@pytest.mark.parametrize("style", ["rope_parameters", "rope_scaling"])
@pytest.mark.parametrize("name", TINY_MODELS)
def test_tiny_model_gives_the_tokens_of_transformers(tmp_path, rng, name, style):
    save_tiny_model(tmp_path, name)
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    prompts = [rng.integers(256, size=length).tolist() for length in (1, 45, 18)]
    expected = transformers_replies(tmp_path, prompts, new_tokens=20)
    assert all(len(set(reply)) > 5 for reply in expected), "a model that repeats itself proves little"
    if style == "rope_scaling":
        rewrite_config_in_the_older_style(tmp_path)
    assert example_replies(tmp_path, prompts, new_tokens=20, chunk_size=13) == expected


def test_any_end_token_of_the_generation_config_ends_a_reply(tmp_path, rng):
    save_tiny_model(tmp_path, "qwen2")
    prompts = [rng.integers(256, size=length).tolist() for length in (3, 30)]
    first, second = transformers_replies(tmp_path, prompts, new_tokens=12)
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [first[4], second[7]]}))
    replies = example_replies(tmp_path, prompts, new_tokens=12, chunk_size=8)
    assert replies == transformers_replies(tmp_path, prompts, new_tokens=12)
    assert max(map(len, replies)) <= 8


def test_the_chat_template_is_used_unless_raw(tmp_path):
    tokenizer = byte_tokenizer()
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"bos_token": {"content": "^"}}))
    assert tokenizer.decode(llama.encode(tmp_path, tokenizer, "Hi", raw=False)) == "Hi"
    (tmp_path / "chat_template.jinja").write_text("{{ bos_token }}[{{ messages[0].content }}]")
    assert tokenizer.decode(llama.encode(tmp_path, tokenizer, "Hi", raw=False)) == "^[Hi]"
    assert tokenizer.decode(llama.encode(tmp_path, tokenizer, "Hi", raw=True)) == "Hi"
    assert tokenizer.decode(llama.encode(tmp_path, tokenizer, "Hi", raw=False, system="Be brief")) == "^[Be brief]"
    assert tokenizer.decode(llama.encode(tmp_path, tokenizer, "Hi", raw=True, system="Be brief")) == "Be brief\n\nHi"


def test_text_streams_in_whole_characters_and_one_reply_at_a_time():
    tokenizer = byte_tokenizer()
    replies = [tokenizer.encode(text).ids for text in ("é日本🙂", "ok")]
    sequences = [SimpleNamespace(), SimpleNamespace()]
    shown = []
    for length in range(1, len(replies[0]) + 1):
        for sequence, reply in zip(sequences, replies, strict=True):
            sequence.reply, sequence.finished = reply[:length], length >= len(reply)
        shown.append(llama.transcript(tokenizer, ["a", "b"], sequences))
    assert list(dict.fromkeys(shown)) == [
        "\n> a\n",
        "\n> a\né",
        "\n> a\né日",
        "\n> a\né日本",
        "\n> a\né日本🙂\n\n> b\nok\n",
    ]


def run_without(packages, *arguments):
    """Run the script as if `packages` were not installed."""
    hide = f"import runpy, sys; sys.modules.update(dict.fromkeys({packages!r}))"
    command = [sys.executable, "-c", f"{hide}; runpy.run_path({str(SCRIPT)!r}, run_name='__main__')", *arguments]
    return subprocess.run(command, capture_output=True, env=os.environ | {"PYTHONUTF8": "1"})


def test_the_command_line_runs_without_torch(tiny_folder):
    texts, tokenizer = ["Hello", "A longer prompt, in chunks"], byte_tokenizer()
    options = ["--model", str(tiny_folder), "--new-tokens", "8", "--chunk-size", "9", "--cache-dtype", "float32"]
    result = run_without(["torch", "transformers"], *options, *texts)
    assert result.returncode == 0, result.stderr
    replies = transformers_replies(tiny_folder, [tokenizer.encode(text).ids for text in texts], new_tokens=8)
    expected = "".join(f"\n> {text}\n{tokenizer.decode(reply)}\n" for text, reply in zip(texts, replies, strict=True))
    assert result.stdout.decode() == expected.replace("\n", os.linesep)
    assert re.search(
        r"(?s)Compiling.*prefill: \d+ tokens, [\d.]+ tokens/s\s+decode: \d+ tokens", result.stderr.decode()
    )


@pytest.mark.parametrize(
    "dtype", ["bfloat16", "float8_e4m3fn", "float8_e5m2", "int8", "int4", "int8,int4", "int4_channel"]
)
def test_the_cache_may_have_any_format_or_a_pair(tiny_folder, capsys, dtype):
    llama.main(["--model", str(tiny_folder), "--new-tokens", "3", "--cache-dtype", dtype, "Hello"])
    report = capsys.readouterr().err
    assert "decode: 2 tokens" in report
    assert f"KVCache: 3 layers, 2 KV heads of 16, {dtype.replace(',', '/')}," in report


def test_a_later_run_loads_its_prompt_from_the_store_unless_the_weights_changed(tiny_folder, tmp_path, capsys):
    def run():
        llama.main(["--model", str(tiny_folder), "--new-tokens", "5", "--store", str(tmp_path / "store"), "Hello " * 7])
        text, report = capsys.readouterr()
        return text, int(re.search(r"loaded from the store: (\d+) tokens", report)[1])

    (text, first), second = run(), run()
    os.utime(next(tiny_folder.glob("model*.safetensors")), ns=(1, 1))
    assert (first, second, run()) == (0, (text, 32), (text, 0))


def test_a_missing_package_names_the_extra():
    result = run_without(["tokenizers"])
    assert result.returncode == 1
    assert result.stderr.decode().strip() == "error: tokenizers is not installed; run: pip install '.[examples]'"


def test_an_unknown_cache_dtype_is_one_line(tiny_folder):
    result = run_without([], "--model", str(tiny_folder), "--new-tokens", "1", "--cache-dtype", "float12")
    assert result.returncode == 1
    assert result.stderr.decode().splitlines()[-1].startswith("error: dtype is 'float12', but must be float32")
    assert b"Traceback" not in result.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["Hi", ""], "a prompt is empty"),
        (["--chunk-size", "0"], "must be at least 1"),
        (["--new-tokens", "0"], "must be at least 1"),
        (["--new-tokens", "127", "Hi"], "2 prompt and 127 new tokens exceed the context of 128"),
        (["--cache-blocks", "1", "--new-tokens", "15", "Hi"], "is 1, but one request alone may need 2"),
        (["--model", "./absent"], "there is no folder ./absent"),
    ],
)
def test_bad_arguments_are_one_line(tiny_folder, arguments, message):
    with pytest.raises(SystemExit, match=f"^error: .*{message}$"):
        llama.main(["--model", str(tiny_folder), *arguments])


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (None, "has no config.json"),
        ({"model_type": "gpt2"}, "is a gpt2 model, but this example runs llama and qwen2"),
        ({"model_type": "llama", "quantization_config": {"bits": 4}}, "has quantised weights"),
        ({"model_type": "llama"}, "has no tokenizer.json"),
    ],
)
def test_unusable_folders_are_one_line(tmp_path, config, message):
    if config:
        (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(SystemExit, match=f"^error: .*{message}.*$"):
        llama.main(["--model", str(tmp_path)])


def test_a_store_names_the_model_briefly_and_a_bad_folder_is_one_line(tiny_folder, tmp_path):
    with llama.open_store(str(tmp_path), "someone/Tiny-1M", tiny_folder) as store:
        assert re.search(r"model='Tiny-1M [0-9a-f]{16}'", repr(store))
    with pytest.raises(SystemExit, match="cannot be opened: Not a directory"):
        llama.open_store(str(tiny_folder / "config.json" / "store"), "Tiny-1M", tiny_folder)
