"""The losses, on plain padded batches: a row for each sequence, and nothing shared."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from gpt1_jax.data.datasets import Example
from gpt1_torch.gpt import GPT

IGNORED = -100


def lm_loss(network: GPT, ids: Tensor, targets: Tensor, reduction: str = "mean") -> Tensor:
    logits = network.logits(network(ids))
    return F.cross_entropy(
        logits.flatten(0, 1), targets.flatten(), ignore_index=IGNORED, reduction=reduction
    )


def completion_loss(network: GPT, examples: Sequence[Example]) -> Tensor:
    """The mean over the tokens of the responses and their ends. Prompts are read, not predicted."""
    device = network.token_embedding.weight.device
    rows = [torch.tensor(example.sequences()[0], device=device).long() for example in examples]
    ids = pad_sequence(rows, batch_first=True, padding_value=IGNORED)
    targets = ids.clone()
    for row, example in zip(targets, examples):
        row[: len(example.context)] = IGNORED
    return lm_loss(network, ids[:, :-1].clamp(min=0), targets[:, 1:])


def extract_logits(
    network: GPT, examples: Sequence[Example], head_dropout: float = 0.0
) -> tuple[Tensor, Tensor, Tensor]:
    """The task's logits, a row for each example; and the padded ids and their hidden states."""
    assert network.task
    sequences = [torch.tensor(ids).long() for each in examples for ids in each.sequences()]
    ids = pad_sequence(sequences, batch_first=True, padding_value=IGNORED)
    ids = ids.to(network.token_embedding.weight.device)
    hidden = network(ids.clamp(min=0))
    extracted = hidden[torch.arange(len(ids)), (ids != IGNORED).sum(dim=1) - 1]
    branches = torch.tensor([len(each.branches) for each in examples])
    present = (torch.arange(int(branches.max())) < branches[:, None]).to(ids.device)
    states = extracted.new_zeros(*present.shape, hidden.shape[-1]).index_put((present,), extracted)
    states = states * F.dropout(torch.ones_like(states[:, :1]), head_dropout, network.training)
    if network.task.shape == "multiple_choice":
        logits = network.task_head(states)[..., 0].masked_fill(~present, -torch.inf)
    else:  # similarity has two sequences, the others one
        logits = network.task_head(states.sum(dim=1))
    return logits, ids, hidden


def task_loss(
    network: GPT, examples: Sequence[Example], lm_weight: float = 0.5, head_dropout: float = 0.1
) -> tuple[Tensor, Tensor]:
    """`task loss + lm_weight * LM loss`, and the task's logits."""
    logits, ids, hidden = extract_logits(network, examples, head_dropout)
    labels = torch.tensor([each.label for each in examples], dtype=torch.float64, device=ids.device)
    if network.task and network.task.is_regression:
        loss = F.mse_loss(logits[:, 0], labels.to(logits.dtype))
    else:
        weights = logits.new_tensor([each.weight for each in examples])
        loss = F.cross_entropy(logits, labels.long(), reduction="none") @ weights / weights.sum()
    targets = ids[:, 1:]
    lm_logits = network.logits(hidden[:, :-1]).flatten(0, 1)
    token_losses = F.cross_entropy(lm_logits, targets.flatten(), reduction="none").view_as(targets)
    sequence_means = token_losses.sum(dim=1) / (targets != IGNORED).sum(dim=1)
    return loss + lm_weight * sequence_means.mean(), logits
