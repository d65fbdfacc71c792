import re

import torch

from sparse_attn import cli, ops
from sparse_attn.cli import commands, demo
from sparse_attn.hf import source


def test_the_demo_finds_its_facts_all_three_ways(monkeypatch, capsys):
    for module, name in [(source, "CPU_TOKENS"), (source, "GPU_TOKENS"), (demo, "LAYER_TOKENS")]:
        monkeypatch.setattr(module, name, 640)  # just past the budget
    monkeypatch.setattr(demo, "FACTS", 2)
    assert cli.main(["demo"]) == 0
    out = capsys.readouterr().out
    assert re.search(r"Facts found\W+2 of 2\W+2 of 2\W+2 of 2", out)
    assert len(re.findall(r"(\d{5})\W+\1\W+\1\W+\1", out)) == 2
    assert f"{ops.resolve_backend('cuda' if torch.cuda.is_available() else 'cpu')} backend" in out


def test_without_the_example_model_the_demo_asks_for_one(monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(commands, "EXAMPLE_MODEL", tmp_path / "absent")
    assert cli.main(["demo"]) == 1
    assert "pass --model" in capsys.readouterr().err
