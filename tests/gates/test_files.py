"""The gate file, and PLAS's."""

import json
import os
from dataclasses import replace

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from sparse_attn.gates import GateSpec, MeanGate, MLPGate, PlasGate, load_gate

SPEC = GateSpec(target="gqa", layers=range(3), heads=4, groups=2, head_dim=64, scale=0.125)
PLAS_NAME = "ernie.layers.{}.self_attn.attn_gate.weight"


def metadata_of(file):
    with safe_open(file, "pt") as opened:
        return opened.metadata()


@pytest.mark.parametrize(
    ("kind", "options"), [(MLPGate, {"width": 64, "key_hidden": 8}), (PlasGate, {}), (MeanGate, {})]
)
@pytest.mark.parametrize("name", ["new/folder", "mine.safetensors"])
def test_a_round_trip_keeps_everything(scramble, tmp_path, kind, options, name):
    gate = scramble(kind(SPEC, block_size=32, budget=300, dense_layers=[1], **options))
    file = gate.save(tmp_path / name)
    loaded = load_gate(tmp_path / name)
    assert type(loaded) is kind and os.listdir(file.parent) == [file.name]
    assert (loaded.spec, loaded.block_size, loaded.budget, loaded.dense_layers) == (SPEC, 32, 300, (1,))
    assert all(weight.requires_grad for weight in loaded.parameters())
    q, keys = torch.randn(3, 4, 64), torch.randn(64, 2, 64)
    assert torch.equal(loaded.layer(2)(q, keys), gate.layer(2)(q, keys))


def test_the_format_of_version_1(tmp_path):
    """Files in the wild depend on every name here."""
    file = MLPGate(SPEC, dense_layers=[1, 2]).save(tmp_path)
    metadata = metadata_of(file)
    assert file.name == "gate.safetensors" and len(metadata.pop("crc32")) == 8
    assert json.loads(metadata.pop("spec")) == {
        "target": "gqa",
        "layers": [0, 1, 2],
        "heads": 4,
        "groups": 2,
        "head_dim": 64,
        "scale": 0.125,
    }
    assert json.loads(metadata.pop("options")) == {
        "block_size": 64,
        "budget": 2048,
        "dense_layers": [1, 2],
        "width": 16,
        "query_hidden": 16,
        "key_hidden": 64,
    }
    assert metadata == {"format": "sparse_attn.gate", "version": "1", "kind": "mlp"}
    assert {name: list(weight.shape) for name, weight in load_file(file).items()} == {
        "layers.0.query.linear": [4, 64, 16],
        "layers.0.query.up": [4, 64, 16],
        "layers.0.query.down": [4, 16, 16],
        "layers.0.key.linear": [2, 64, 16],
        "layers.0.key.up": [2, 64, 64],
        "layers.0.key.down": [2, 64, 16],
    }


def test_gates_for_both_example_models_fit_4_mb(tmp_path):
    smollm2 = replace(SPEC, layers=range(30), heads=9, groups=3)
    tiny_dsa = replace(SPEC, target="indexer", layers=range(4), heads=16, groups=1, head_dim=128)
    assert sum(MLPGate(spec).save(tmp_path).stat().st_size for spec in (smollm2, tiny_dsa)) < 4e6


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    def full_disk(_):
        raise OSError("no space left")

    file, diverged = MLPGate(SPEC).save(tmp_path), MLPGate(SPEC)
    before = file.read_bytes()
    diverged.layer(1).key.up.data[0, 0, 0] = torch.nan
    with pytest.raises(ValueError, match=r"finite.*layers\.1\.key\.up"):
        diverged.save(tmp_path)
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="no space"):
        MLPGate(SPEC).save(tmp_path)
    assert os.listdir(tmp_path) == [file.name] and file.read_bytes() == before


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:100],
        lambda data: data[:-2],
        lambda data: data[:-2] + bytes([data[-2] ^ 1]) + data[-1:],
        lambda data: b"version https://git-lfs.github.com/spec/v1\n",
    ],
    ids=["empty", "cut in the header", "cut in the weights", "one bit flipped", "a pointer"],
)
def test_a_damaged_file_is_refused(tmp_path, damage):
    file = MLPGate(SPEC).save(tmp_path)
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(ValueError, match=r"gate\.safetensors is damaged"):
        load_gate(tmp_path)


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({"version": "2"}, "got the newer 2; upgrade"),
        ({"version": "one"}, "damaged: its format version"),
        ({"kind": "oracle"}, "got 'oracle'; upgrade"),
        ({"format": "pt"}, "must be a gate file"),
        ({"spec": "{"}, "damaged"),
        ({"options": '{"width": 64}'}, "damaged"),
        ({"options": '{"key_hidden": 1000000000000}'}, "damaged"),
    ],
)
def test_metadata_that_we_cannot_follow_are_refused(tmp_path, changed, message):
    file = MLPGate(SPEC).save(tmp_path)
    save_file(load_file(file), tmp_path / "changed.safetensors", metadata_of(file) | changed)
    with pytest.raises(ValueError, match=message):
        load_gate(tmp_path / "changed.safetensors")


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(ValueError, match=r"no file at .*gate\.safetensors"):
        load_gate(tmp_path)


def test_plas_weights_go_both_ways(tmp_path):
    theirs = {PLAS_NAME.format(number): torch.randn(2, 128, 64).bfloat16() for number in (0, 1)}
    save_file(theirs, tmp_path / "plas_attention_mlp_weight.safetensors")
    gate = PlasGate.load_plas(tmp_path, SPEC)
    assert (gate.block_size, gate.dense_layers) == (128, (2,))
    assert torch.equal(gate.layer(1).weight, theirs[PLAS_NAME.format(1)].float())
    file = gate.save_plas(tmp_path / "out")
    assert file.name == "plas_attention_mlp_weight.safetensors"
    torch.testing.assert_close(load_file(file), theirs, atol=0, rtol=0)


@pytest.mark.parametrize(("layer", "shape"), [(0, (4, 128, 64)), (0, (2, 1024, 64)), (7, (2, 128, 64))])
def test_plas_weights_of_another_model_or_span_are_refused(tmp_path, layer, shape):
    save_file({PLAS_NAME.format(layer): torch.zeros(shape)}, tmp_path / "theirs.safetensors")
    with pytest.raises(ValueError, match=r"layers up to 2, each \[2, P, 64\]"):
        PlasGate.load_plas(tmp_path / "theirs.safetensors", SPEC)
