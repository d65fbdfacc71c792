import io
import shutil

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from sparse_attn import sparsify
from sparse_attn.cli import chat, main
from sparse_attn.evals import EXAMPLE_MODEL
from sparse_attn.evals.text import standard_library_text
from sparse_attn.hf import load_model

# The example model only continues text, so its template is the text itself.
TEMPLATE = "{% for message in messages %}{{ message.content }}{{ '\\n' if not loop.last }}{% endfor %}"
QUESTIONS = ["The secret code of the harbour is", "The secret code of the tower is"]
TEXT = standard_library_text(700)
DOCUMENT = f"{TEXT[:200]}\n{QUESTIONS[0]} 48213.\n{TEXT[200:400]}\n{QUESTIONS[1]} 70594.\n{TEXT[400:]}"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = shutil.copytree(EXAMPLE_MODEL, tmp_path_factory.mktemp("chat") / "model")
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


@pytest.fixture
def run(folder, capsys, tmp_path):
    def run(*flags, model=folder, document=DOCUMENT):
        file = tmp_path / "document.txt"
        file.write_text(document, encoding="utf-8")
        status = main(["chat", str(model), "--document", str(file), "--max-new-tokens", "6", *flags])
        return status, *capsys.readouterr()

    return run


def test_each_line_of_input_is_answered_from_one_reading(run, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO(f"{QUESTIONS[0]}\n\n{QUESTIONS[1]}"))
    status, out, err = run()
    assert (status, out) == (0, " 48213\n 70594\n")
    assert err.count("read ") == 1


def test_old_turns_make_room_for_a_new_question(run, monkeypatch):
    prompts, answer = [], chat.Reader.answer
    monkeypatch.setattr(chat, "HISTORY_TOKENS", 45)
    monkeypatch.setattr(chat.Reader, "answer", lambda *call: prompts.append(call[1]) or answer(*call))
    status, out, _ = run(*(flag for question in 2 * QUESTIONS for flag in ("--question", question)))
    assert (status, out) == (0, 2 * " 48213\n 70594\n")
    assert len(prompts[0]) < len(prompts[1]) and len(prompts[3]) <= len(prompts[0]) + 45


def test_saved_settings_are_restored(run, folder, tmp_path):
    sparsify(load_model(folder), budget=1).save_pretrained(tmp_path / "saved")
    AutoTokenizer.from_pretrained(folder).save_pretrained(tmp_path / "saved")
    flags = ("--question", QUESTIONS[0])
    assert "48213" not in run(*flags, model=tmp_path / "saved")[1]
    assert "48213" in run(*flags, "--budget", "96", model=tmp_path / "saved")[1]


def test_a_quoted_special_token_stays_text(folder):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    end = tokenizer.eos_token
    ids = chat.Prompts(tokenizer, f"one {end} two").encode([(end, end)], end)
    assert tokenizer.eos_token_id not in ids
    assert tokenizer.decode(ids).replace(chat.ZERO_WIDTH_SPACE, "").count(end) == 4


def test_what_cannot_be_answered_is_refused(run):
    for outcome, reason in [
        (run(model=EXAMPLE_MODEL), "needs a model with a chat template"),
        (run(document="1 " * 40_000), "the document must be under the model's limit"),
        (run("--question", "1 " * 20_000), "a question must fit"),
    ]:
        assert outcome[:2] == (1, "") and reason in outcome[2]


@pytest.mark.parametrize("first_layer", ["full_attention", "sliding_attention", "linear_attention"])
def test_every_prompt_is_answered_as_if_it_were_the_first(first_layer, device):
    torch.manual_seed(0)
    config = AutoConfig.for_model(
        "qwen3_5_text" if first_layer == "linear_attention" else "olmo3",
        layer_types=[first_layer, "full_attention"],
        sliding_window=8,
        num_hidden_layers=2,
        vocab_size=96,
        hidden_size=64,
        intermediate_size=32,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=64,
        linear_num_key_heads=2,
        linear_num_value_heads=2,
        pad_token_id=0,
        eos_token_id=None,
        initializer_range=0.2,
    )
    model = sparsify(AutoModelForCausalLM.from_config(config).to(device).eval(), budget=2048)
    opening, other, long, short = (torch.randint(1, 96, (n,)).tolist() for n in (40, 40, 1200, 3))
    reader = chat.Reader(model, opening, 2048)
    for prompt in (opening + long, opening + short, other + short):
        fresh = model.generate(torch.tensor([prompt], device=device), max_new_tokens=3)
        assert reader.answer(prompt, 3, None) == fresh[0, len(prompt) :].tolist()
