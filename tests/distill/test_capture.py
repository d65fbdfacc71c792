import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from sparse_attn import sparsify
from sparse_attn.gates import MLPGate
from sparse_attn.gates.mlp import MLPGateLayer
from sparse_attn.hf import capture as capturing
from sparse_attn.hf import describe
from sparse_attn.hf.capture import capture, gate_inputs
from sparse_attn.hf.families import attention_modules, find_decoder


def random_ids(count):
    return torch.randint(4096, (count,), generator=torch.Generator().manual_seed(0))


def teacher(make_model, family):
    model = make_model(family)
    return sparsify(model) if family == "deepseek_v32" else model


def test_the_teacher_shows_what_an_installed_gate_is_given(make_model, family, monkeypatch):
    monkeypatch.setattr(capturing, "CHUNK_TOKENS", 100)  # dense MLA then reads in three parts
    ids, rows, model = random_ids(256), torch.tensor([0, 99, 100, 255]), teacher(make_model, family)
    shown = capture(model, ids, rows, [1])[1]

    given, encode_keys, query_codes = {}, MLPGateLayer.encode_keys, MLPGateLayer.query_codes
    monkeypatch.setattr(MLPGateLayer, "encode_keys", lambda *a: given.update(keys=a[1]) or encode_keys(*a))
    monkeypatch.setattr(MLPGateLayer, "query_codes", lambda *a: given.update(q=a[1:]) or query_codes(*a))
    spec = describe(model)
    sparsify(model, gate=MLPGate(spec, budget=128, dense_layers=set(spec.layers) - {1}))(ids[None])

    q, weights = given["q"]
    expected = q[rows], given["keys"], None if weights is None else weights[rows]
    torch.testing.assert_close(tuple(shown), expected, atol=1e-3, rtol=0)  # float32 sums in another order


def test_no_hook_is_left_on_the_model(make_model):
    model = make_model()
    before = model(random_ids(8)[None]).logits
    capture(model, random_ids(16), torch.tensor([3]), [0, 1])
    assert torch.equal(model(random_ids(8)[None]).logits, before)


class Largest(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.elements = max(self.elements, result.numel() if isinstance(result, torch.Tensor) else 0)
        return result


@pytest.mark.parametrize("family", ["llama", "deepseek_v3"])  # an indexer's layers are ours, and chunked
def test_twice_the_context_makes_no_tensor_over_twice_as_large(make_model, family):
    model, sizes = make_model(family), []
    for length in (1024, 2048):
        with Largest() as largest:
            capture(model, random_ids(length), torch.tensor([length - 1]), [0, 1])
        sizes.append(largest.elements)
    assert sizes[1] <= 2 * sizes[0]


def test_tokens_after_a_gap_in_the_positions_still_attend_to_those_before_it(make_model, family, monkeypatch):
    monkeypatch.setattr(capturing, "CHUNK_TOKENS", 100)
    ids, rows, model = random_ids(256), torch.tensor([0, 149, 150, 255]), teacher(make_model, family)
    positions = torch.cat([torch.arange(150), torch.arange(450, 556)])
    shown = capture(model, ids, rows, [1], positions)[1]

    calls = []  # the same tokens at the same positions, with padding in the gap
    attention = attention_modules(find_decoder(model))[1]
    attention.register_forward_pre_hook(lambda _, args, named: calls.append(named), with_kwargs=True)
    padded = torch.zeros(556, dtype=torch.long).index_put((positions,), ids)
    mask = torch.zeros_like(padded).index_fill(0, positions, 1)
    model(padded[None], attention_mask=mask[None], position_ids=torch.arange(556)[None], use_cache=False)
    expected = gate_inputs(model, 1, calls[0], positions[rows])
    torch.testing.assert_close(shown.q, expected.q, atol=1e-3, rtol=0)
    torch.testing.assert_close(shown.keys, expected.keys[positions], atol=1e-3, rtol=0)
