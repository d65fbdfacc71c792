import pytest
import torch

from sparse_attn import ops
from sparse_attn.distill import gate_init
from sparse_attn.distill.losses import compare
from sparse_attn.gates import GateSpec, MeanGate, MLPGate
from sparse_attn.gates.spec import GateInputs
from sparse_attn.layout import FP8

SPEC = GateSpec(target="gqa", layers=(0,), heads=4, groups=2, head_dim=32, scale=0.25)


def random_inputs(queries, keys=512):
    torch.manual_seed(0)
    return GateInputs(torch.randn(queries, 4, 32), torch.randn(keys, 2, 32))


def test_the_loss_is_the_divergence_over_free_blocks_and_one_forced_bucket():
    inputs, layer = random_inputs(1), MeanGate(SPEC, block_size=64).layer(0)
    keys = inputs.keys[:384].repeat_interleave(2, 1).double()  # a query at 400 has six blocks before its own
    logits = 0.25 * (inputs.q[0] * keys).sum(2).view(6, 64, 4)
    blocks = logits.flatten(0, 1).softmax(0).view(6, 64, 4).sum(1), logits.mean(1).softmax(0)
    p, q = (torch.cat([share[1:5], share[:1] + share[5:]]) for share in blocks)
    loss = compare(layer, inputs, torch.tensor([400])).divergence()
    assert loss.item() == pytest.approx((p * (p / q).log()).sum(0).mean().item(), rel=1e-4)


def test_later_keys_change_neither_the_loss_nor_its_gradients():
    inputs, layer = random_inputs(3), MLPGate(SPEC, block_size=16).layer(0)
    padded = inputs._replace(keys=torch.cat([inputs.keys[:320], torch.full((203, 2, 32), 50.0)]))
    results = []
    for shown in (inputs, padded):
        loss = compare(layer, shown, torch.tensor([16, 200, 319])).divergence()
        results.append([loss, *torch.autograd.grad(loss, list(layer.parameters()))])
    torch.testing.assert_close(*results)


def test_the_student_is_scored_on_the_fp8_codes_of_inference():
    inputs, layer = random_inputs(1), MLPGate(SPEC, block_size=16).layer(0)
    scores = ops.block_scores(layer.query_codes(inputs.q).to(FP8), layer.encode_keys(inputs.keys), 16)
    student = compare(layer, inputs, torch.tensor([511])).student
    expected = scores[..., :31].float().log_softmax(2)
    torch.testing.assert_close(student[..., :31], expected, atol=0.01, rtol=0)  # the op's float16


def test_recall_counts_a_needle_only_if_its_block_is_kept():
    q, keys = torch.ones(1, 4, 32), torch.zeros(512, 2, 32)
    keys[130], keys[200:204] = 3, 1  # the needle, and a block with a better mean
    layer = MeanGate(SPEC, block_size=64).layer(0)
    comparison = compare(layer, GateInputs(q, keys), torch.tensor([511]))
    assert (comparison.recall(256).item(), comparison.recall(320).item()) == pytest.approx((0, 1), abs=1e-3)


def test_the_start_recovers_low_rank_logits_beside_an_outlier_channel():
    torch.manual_seed(0)
    q, keys = torch.randn(256, 4, 12) @ torch.randn(12, 32), torch.randn(512, 2, 32)
    keys[..., 5] += 100
    layer = MLPGate(SPEC).layer(0)
    gate_init.standardize(layer)
    gate_init.fit(layer, GateInputs(q, keys))
    gate_init.fold(layer)
    exact = 0.25 * torch.einsum("thd,shd->ths", q, keys.repeat_interleave(2, 1))
    assert (layer(q, keys) - exact).std() < 0.01 * exact.std(2).mean()
