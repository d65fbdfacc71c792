"""The gate file, and PLAS's."""

import json
import os
import zlib
from dataclasses import replace

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from sparse_attn.gates import GateSpec, MeanGate, MLPGate, PlasGate, Provenance, load_gate
from sparse_attn.gates.files import GATE, write_file

SPEC = GateSpec(target="gqa", layers=range(3), heads=4, groups=2, head_dim=64, scale=0.125)
WIDE = replace(SPEC, head_dim=128)
PLAS_NAME = "ernie.layers.{}.self_attn.attn_gate.weight"


def metadata_of(file):
    with safe_open(file, "pt") as opened:
        return opened.metadata()


def restamp(file, changed):
    metadata = {name: value for name, value in metadata_of(file).items() if name != "crc32"}
    write_file(file, load_file(file), metadata | changed, GATE)


@pytest.mark.parametrize(
    ("kind", "options"), [(MLPGate, {"width": 64, "key_hidden": 8}), (PlasGate, {}), (MeanGate, {})]
)
@pytest.mark.parametrize("name", ["new/folder", "mine.safetensors"])
def test_a_round_trip_keeps_everything(scramble, tmp_path, kind, options, name):
    gate = scramble(kind(SPEC, block_size=32, budget=300, dense_layers=[1], **options))
    gate.provenance = Provenance("owner/name", {"hidden_size": 8}, training={"steps": 3})
    file = gate.save(tmp_path / name)
    loaded = load_gate(tmp_path / name)
    assert type(loaded) is kind and os.listdir(file.parent) == [file.name]
    assert (loaded.spec, loaded.block_size, loaded.budget, loaded.dense_layers) == (SPEC, 32, 300, (1,))
    assert loaded.provenance == gate.provenance
    assert all(weight.requires_grad for weight in loaded.parameters())
    q, keys = torch.randn(3, 4, 64), torch.randn(64, 2, 64)
    assert torch.equal(loaded.layer(2)(q, keys), gate.layer(2)(q, keys))


def test_the_format_of_version_2(tmp_path):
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
    assert metadata == {"format": "sparse_attn.gate", "version": "2", "kind": "mlp"}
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
        ({"version": "3"}, "got the newer 3; upgrade"),
        ({"version": "one"}, "damaged: its format version"),
        ({"version": "1"}, "checksum"),
        ({"format": "pt"}, "must be a gate file"),
        ({"options": '{"block_size": 16}'}, "checksum"),
        ({"note": "added"}, "checksum"),
    ],
)
def test_changed_metadata_are_refused(tmp_path, changed, message):
    file = MLPGate(SPEC).save(tmp_path)
    save_file(load_file(file), tmp_path / "changed.safetensors", metadata_of(file) | changed)
    with pytest.raises(ValueError, match=message):
        load_gate(tmp_path / "changed.safetensors")


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({"kind": "oracle"}, "got 'oracle'; upgrade"),
        ({"spec": "{"}, "do not describe"),
        ({"options": '{"width": 64}'}, "do not describe"),
        ({"options": '{"key_hidden": 1000000000000}'}, "do not describe"),
        ({"provenance": "[]"}, "provenance cannot be read"),
    ],
)
def test_metadata_that_we_cannot_follow_are_refused(tmp_path, changed, message):
    restamp(MLPGate(SPEC).save(tmp_path), changed)
    with pytest.raises(ValueError, match=message):
        load_gate(tmp_path)


def test_metadata_of_a_later_release_are_passed_over(tmp_path):
    restamp(MLPGate(SPEC, budget=300).save(tmp_path), {"later": "[1, 2]"})
    assert load_gate(tmp_path).budget == 300


def test_the_checksum_is_the_documented_one(tmp_path):
    file = PlasGate(SPEC).save(tmp_path)
    metadata, tensors = metadata_of(file), load_file(file)
    stored = metadata.pop("crc32")
    layout = {name: ["torch.bfloat16", [2, 64, 64]] for name in tensors}
    data = json.dumps([metadata, layout], sort_keys=True).encode()
    data += b"".join(tensors[name].view(torch.int16).numpy().tobytes() for name in sorted(tensors))
    assert stored == f"{zlib.crc32(data):08x}"


@pytest.mark.parametrize("method", ["save", "save_plas"])
def test_a_save_replaces_only_a_file_of_its_own_kind(scramble, tmp_path, method):
    gate = PlasGate(WIDE, block_size=128)
    (tmp_path / "notes.txt").write_text("mine")
    save_file({"weight": torch.ones(2)}, tmp_path / "model.safetensors")
    getattr(gate, "save" if method == "save_plas" else "save_plas")(tmp_path / "other.safetensors")
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    for file in before:
        with pytest.raises(ValueError, match="another kind of file"):
            getattr(gate, method)(file)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before

    (own := tmp_path / "empty").touch()  # as tempfile makes it
    earlier = getattr(gate, method)(own).read_bytes()
    assert getattr(scramble(gate), method)(own).read_bytes() != earlier


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(ValueError, match=r"no file at .*gate\.safetensors"):
        load_gate(tmp_path)


def test_plas_weights_go_both_ways(tmp_path):
    theirs = {PLAS_NAME.format(number): torch.randn(2, 128, 128).bfloat16() for number in (0, 1)}
    save_file(theirs, tmp_path / "plas_attention_mlp_weight.safetensors")
    gate = PlasGate.load_plas(tmp_path, WIDE)
    assert (gate.block_size, gate.dense_layers) == (128, (2,))
    assert torch.equal(gate.layer(1).weight, theirs[PLAS_NAME.format(1)].float())
    file = gate.save_plas(tmp_path / "out")
    assert file.name == "plas_attention_mlp_weight.safetensors"
    with safe_open(file, "np") as opened:  # as FastDeploy opens it
        ours = {name: torch.from_numpy(opened.get_tensor(name)) for name in theirs}
    torch.testing.assert_close(ours, theirs, atol=0, rtol=0, check_dtype=False)


@pytest.mark.parametrize(
    ("spec", "options", "reason"),
    [
        (WIDE, {"block_size": 64}, "a block_size of 64"),
        (SPEC, {}, "heads x 64"),
        (replace(WIDE, target="indexer", groups=1), {}, "got indexer"),
        (WIDE, {"dense_layers": [0, 2]}, r"none for layers \[0\]"),
        (replace(WIDE, layers=(0, 2, 4)), {}, r"none for layers \[1, 3\]"),
    ],
)
def test_what_fastdeploy_cannot_run_is_not_written(tmp_path, spec, options, reason):
    with pytest.raises(ValueError, match=reason):
        PlasGate(spec, **{"block_size": 128} | options).save_plas(tmp_path)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(("layer", "shape"), [(0, (4, 128, 64)), (0, (2, 1024, 64)), (7, (2, 128, 64))])
def test_plas_weights_of_another_model_or_span_are_refused(tmp_path, layer, shape):
    save_file({PLAS_NAME.format(layer): torch.zeros(shape)}, tmp_path / "theirs.safetensors")
    with pytest.raises(ValueError, match=r"layers up to 2, each \[2, P, 64\]"):
        PlasGate.load_plas(tmp_path / "theirs.safetensors", SPEC)
