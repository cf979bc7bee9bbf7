"""`moeserve eval`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Option

from moeserve.cli import frontend as shared
from moeserve.errors import InvalidRequest


def command(
    model: shared.Model,
    text: Annotated[Path, Option(metavar="FILE", help="The text to predict.")],
    quant: shared.Quant = None,
    connect: shared.Connect = None,
    max_tokens: Annotated[int, Option(min=2, max=10**7, help="How much of the text.")] = 2560,
    window: Annotated[int, Option(min=2, help="Tokens in each independent piece.")] = 512,
    mx_scale_rule: shared.MxScaleRule = None,
    route: shared.Route = "auto",
    shards: shared.Shards = None,
    tp: shared.Tp = None,
    revision: shared.Revision = None,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Compare a model's predictions through the service with those of its 16-bit arithmetic."""
    from moeserve.checkpoint.source import Checkpoint

    checkpoint = Checkpoint.open(model, revision)
    from moeserve.frontends.transformers import evaluation
    from moeserve.frontends.transformers.text import context_length, load_tokenizer

    content = evaluation.read_text(text, max_tokens)
    batches = evaluation.cut_batches(load_tokenizer(checkpoint), content, window, max_tokens)
    if batches[0].shape[1] > (limit := context_length(checkpoint)):
        raise InvalidRequest(f"--window {window} is longer than the model's context of {limit}")
    settings = {"quant": quant, "mx_scale_rule": mx_scale_rule, "shards": shards, "tp": tp}
    with shared.frontend(checkpoint, connect, route, **settings) as served:
        reference = evaluation.reference_model(checkpoint, served.device)
        quality = evaluation.compare(served, reference, batches)

    if as_json:
        print(json.dumps(asdict(quality)))
        return
    change = quality.perplexity / quality.reference_perplexity - 1
    print(f"tokens predicted      {quality.tokens}")
    print(f"perplexity            {quality.perplexity:.3f} ({change:+.2%})")
    print(f"reference perplexity  {quality.reference_perplexity:.3f}")
    print(f"KL from reference     {quality.kl:.4f}")
    print(f"same top token        {quality.top1_agreement:.1%}")
