"""How far a gate's view of the blocks is from its teacher's."""

from dataclasses import dataclass

import torch
from einops import einsum
from torch import Tensor

from sparse_attn import reference
from sparse_attn.gates import GateLayer, GateSpec
from sparse_attn.gates.mlp import MLPGateLayer
from sparse_attn.gates.spec import GateInputs
from sparse_attn.layout import FP8, FP8_MAX

_NEVER = -1e9  # a logit with no weight, which unlike -inf keeps gradients finite


@dataclass(frozen=True)
class Comparison:
    """For T queries, the log-probabilities [T, H or 1, blocks] of the blocks before each one's own.

    The teacher's is the sum over a block's tokens. The gate's is the softmax that selection takes.
    """

    teacher: Tensor
    student: Tensor
    ends: Tensor  # [T]: a query's position, plus one
    layer: GateLayer

    def divergence(self) -> Tensor:
        """Return the mean KL divergence of the gate from the teacher.

        The forced blocks count as one. Their order changes no selection, but their total says how much
        of a say a head has in its group.
        """
        forced = self._ranks(torch.zeros_like(self.student[:, :1]), groups=1) > 1
        teacher, student = (
            torch.cat([p.where(~forced, _NEVER), p.where(forced, _NEVER).logsumexp(-1, keepdim=True)], -1)
            for p in (self.teacher, self.student)
        )
        return (teacher.exp() * (teacher - student)).sum(-1).mean()

    def recall(self, budget: int) -> Tensor:
        """Return [T]: the share of the teacher's probability that lies in the gate's ``budget`` tokens."""
        ranks = self._ranks(self.student, self.layer.spec.groups)
        kept = ranks.topk(min(-(-budget // self.layer.block_size), ranks.shape[2])).indices
        kept = kept.repeat_interleave(self.teacher.shape[1] // kept.shape[1], 1)
        return self.teacher.gather(2, kept).exp().sum(2).mean(1)

    def _ranks(self, scores: Tensor, groups: int) -> Tensor:
        return reference.rank_blocks(scores.detach(), self.layer.block_size, groups=groups, ends=self.ends)


def compare(layer: GateLayer, inputs: GateInputs, positions: Tensor) -> Comparison:
    """Score the queries of ``inputs``, which stand at ``positions`` past the first block, both ways."""
    size, blocks = layer.block_size, len(inputs.keys) // layer.block_size
    weights = None if inputs.weights is None else inputs.weights.float()
    inputs = GateInputs(inputs.q.float(), inputs.keys[: blocks * size].float(), weights)
    past = torch.arange(blocks, device=positions.device) < (positions // size)[:, None, None]
    teacher = _teacher_logits(layer.spec, inputs).unflatten(2, (blocks, -1)).logsumexp(3)
    student = _student_logits(layer, inputs).unflatten(2, (blocks, -1)).max(3).values
    teacher, student = (logits.where(past, _NEVER).log_softmax(2) for logits in (teacher, student))
    return Comparison(teacher, student, positions + 1, layer)


def _teacher_logits(spec: GateSpec, inputs: GateInputs) -> Tensor:
    dots = _dots(inputs.q * spec.scale, inputs.keys)
    return dots if inputs.weights is None else inputs.weights[:, None] @ dots.relu_()


def _student_logits(layer: GateLayer, inputs: GateInputs) -> Tensor:
    if not isinstance(layer, MLPGateLayer):
        return layer(*inputs)
    return _dots(_rounded(layer.query_codes(inputs.q, inputs.weights)), _rounded(layer.key(inputs.keys)))


def _dots(q: Tensor, keys: Tensor) -> Tensor:
    return einsum(q.unflatten(1, (keys.shape[1], -1)), keys, "t g h d, s g d -> t g h s").flatten(1, 2)


def _rounded(codes: Tensor) -> Tensor:
    """Round to FP8 as inference does, and let the gradient straight through."""
    return codes + (codes.clamp(-FP8_MAX, FP8_MAX).to(FP8).float() - codes).detach()
