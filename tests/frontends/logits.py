"""Inputs for tiny models, and the measure by which their outputs are compared."""

import json

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"

# Bounds on `typical_error` for a whole tiny model, with 16-bit and with 8-bit experts.
SAME = 0.02
CLOSE = 0.1
# With 8-bit activations in attention too: a dozen layers in a row round by 2.7% each.
ROUGH = 0.15


def plain(folder):
    """transformers alone."""
    name = json.loads((folder / "config.json").read_text())["architectures"][0]
    return getattr(transformers, name).from_pretrained(folder, dtype=torch.bfloat16)


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def prompts(count=4, length=32):
    return torch.randint(3, 256, (count, length), generator=torch.Generator().manual_seed(1))


@torch.no_grad()
def logits_of(model, ids=None):
    ids = prompts() if ids is None else ids
    return model(input_ids=ids.to(model.device)).logits.float().cpu()


def typical_error(logits, reference):
    """The median token's relative error, for logits or log-probabilities.

    Rounding can flip a near tie in a random router, and that token then differs entirely.
    """
    logits, reference = (x - x.mean(-1, keepdim=True) for x in (logits, reference))
    return ((logits - reference).norm(dim=-1) / reference.norm(dim=-1)).median().item()


def write_tokenizer(folder):
    """A token for each byte."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({byte: index for index, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    return folder
