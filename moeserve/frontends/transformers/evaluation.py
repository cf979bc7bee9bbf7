"""How far the service moves a model's predictions from those of its own checkpoint."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from moeserve.checkpoint.source import Checkpoint
from moeserve.errors import InvalidRequest
from moeserve.frontends.transformers.model import build_model
from moeserve.kernels.reference import exact_experts

BATCH_TOKENS = 2560  # the reference reads every expert once per batch
_CHARACTERS_PER_TOKEN = 64  # an upper bound, so that a huge file is not read to its end


@dataclass(frozen=True)
class Quality:
    perplexity: float
    reference_perplexity: float
    kl: float  # nats per token, from the reference
    top1_agreement: float
    tokens: int  # those predicted


def read_text(path: Path, tokens: int) -> str:
    """Enough of the file for `tokens` tokens."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(_CHARACTERS_PER_TOKEN * tokens)
    except OSError as error:
        raise InvalidRequest(f"cannot read {path}: {error.strerror}") from error
    except UnicodeError as error:
        raise InvalidRequest(f"{path} is not UTF-8 text; save it as UTF-8") from error
    if "\0" in text:
        raise InvalidRequest(f"{path} holds NUL characters; save it as UTF-8 text")
    return text


def cut_batches(tokenizer: Any, text: str, window: int, tokens: int) -> list[Tensor]:
    """The first `tokens` tokens as batches `[n, window]`; a short last window is its own batch."""
    ids = torch.tensor(tokenizer(text, verbose=False)["input_ids"][:tokens])
    if len(ids) < 2:
        raise InvalidRequest(f"the text has {len(ids)} tokens; at least 2 are needed")
    whole = len(ids) // window * window
    batches = ids[:whole].view(-1, window).split(max(1, BATCH_TOKENS // window))
    return [batch for batch in (*batches, ids[None, whole:]) if batch.numel() > 1]


def reference_model(checkpoint: Checkpoint, device: torch.device | str) -> Any:
    """The checkpoint in 16 bits, dequantized. It holds one layer's experts at a time."""
    stored = checkpoint.as_stored()

    def experts(layer: int, hidden: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        matrices = stored.read(layer, range(stored.spec.experts), device=hidden.device)
        return exact_experts(stored.spec, matrices, hidden, ids, weights).to(hidden.dtype)

    return build_model(stored, experts, quantized=False).to(device)


def _predictions(model: Any, batch: Tensor) -> Iterator[Tensor]:
    """Log-probabilities `[window - 1, vocabulary]`, a window at a time: fp32 ones are large."""
    for logits in model(input_ids=batch.to(model.device), use_cache=False).logits:
        yield logits[:-1].float().log_softmax(-1)


@torch.inference_mode()
def compare(model: Any, reference: Any, batches: Sequence[Tensor]) -> Quality:
    loss = reference_loss = kl = agreed = 0.0
    tokens = 0
    for batch in batches:
        windows = zip(
            batch, _predictions(model, batch), _predictions(reference, batch), strict=True
        )
        for ids, served, exact in windows:
            following = ids[1:, None].to(served.device)
            loss -= served.gather(1, following).sum().item()
            reference_loss -= exact.gather(1, following).sum().item()
            kl += (exact.exp() * (exact - served)).sum().item()
            agreed += (served.argmax(-1) == exact.argmax(-1)).sum().item()
            tokens += len(following)
    perplexities = math.exp(loss / tokens), math.exp(reference_loss / tokens)
    return Quality(*perplexities, kl / tokens, agreed / tokens, tokens)
