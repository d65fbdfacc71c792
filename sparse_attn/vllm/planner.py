"""From vLLM's description of a step to a ``Batch``. Nothing here waits for the GPU."""

from itertools import groupby
from typing import Protocol

import torch
from torch import Tensor

from sparse_attn.batch import PAGE_SIZE, Batch, Group, pages_for
from sparse_attn.ragged import RaggedBatch


class Metadata(Protocol):
    """What is read of vLLM's ``CommonAttentionMetadata``. A request that pads a step has no tokens."""

    query_start_loc_cpu: Tensor  # [requests + 1], where each request's new tokens begin
    seq_lens: Tensor  # int32 [requests], with the new tokens
    seq_lens_cpu_upper_bound: Tensor  # exact, unless drafts may yet be rejected
    block_table_tensor: Tensor  # int32 [requests, pages]
    slot_mapping: Tensor  # int64 [tokens], -1 for padding
    num_actual_tokens: int  # with the padding
    max_query_len: int


class EnginePlanner:
    """Plans vLLM's steps. Its batches share their tensors, so each step updates what a CUDA graph reads.

    Args:
        max_tokens: The most tokens in a step.
        device: Where the model runs.
    """

    def __init__(self, max_tokens: int, device: torch.device) -> None:
        self._zeros = torch.zeros(max_tokens, dtype=torch.int32, device=device)
        self._ends = torch.zeros_like(self._zeros)
        self._from_last = torch.arange(1 - max_tokens, 1, dtype=torch.int32, device=device)

    def plan(self, step: Metadata) -> Batch:
        """Return the batch of a step, without its padding. Like requests in a row are one group."""
        counts, lengths = step.query_start_loc_cpu.diff().tolist(), step.seq_lens_cpu_upper_bound.tolist()
        groups, request, token = [], 0, 0
        for new, run in groupby(counts):
            requests = slice(request, request + len(list(run)))
            tokens = slice(token, token + new * (requests.stop - request))
            request, token = requests.stop, tokens.stop
            if not new:
                continue
            length = max(new, *lengths[requests])
            table = step.block_table_tensor[requests, : pages_for(length)].contiguous()
            groups.append(Group(tokens, table, length, prompts=length == new))
            ends = self._ends[tokens].view(-1, new)
            torch.add(step.seq_lens[requests, None], self._from_last[-new:], out=ends)
        self._ends[token : step.num_actual_tokens].zero_()
        return self._batch(step, tuple(groups), token)

    def plan_for_graph(self, step: Metadata) -> Batch:
        """Return a batch to capture, from a step whose requests bring equally many tokens.

        After ``plan``, the graph serves any such step that is padded to this size, at any length. vLLM
        keeps its page table and slots in place.
        """
        self.plan(step)
        table = step.block_table_tensor[: step.num_actual_tokens // step.max_query_len]
        tokens = len(table) * step.max_query_len
        return self._batch(step, (Group(slice(0, tokens), table, table.shape[1] * PAGE_SIZE),), tokens)

    def _batch(self, step: Metadata, groups: tuple[Group, ...], tokens: int) -> Batch:
        """The positions stay 0: vLLM brings its own for RoPE."""
        zeros = self._zeros[:tokens]
        return RaggedBatch(zeros, step.slot_mapping[:tokens], zeros, self._ends[:tokens], groups)
