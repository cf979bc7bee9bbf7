"""`moeserve generate`."""

from typing import Annotated

from typer import Argument, Option

from moeserve.cli import frontend as shared
from moeserve.errors import InvalidRequest


def command(
    model: shared.Model,
    prompt: Annotated[str, Argument(help="The question, or with --no-chat the text to continue.")],
    connect: shared.Connect = None,
    max_tokens: Annotated[int, Option(min=1, help="The longest answer.")] = 256,
    temperature: Annotated[float, Option(help="0 takes the likeliest token.")] = 0.0,
    chat: Annotated[bool, Option(help="Use the model's chat template, if it has one.")] = True,
    route: shared.Route = "auto",
    quant: shared.Quant = None,
    shards: shared.Shards = None,
    tp: shared.Tp = None,
    revision: shared.Revision = None,
) -> None:
    """Stream a model's answer, with its experts in the service."""
    if temperature and not 1e-4 <= temperature <= 100:
        raise InvalidRequest(f"--temperature is {temperature}; use 0, or from 0.0001 to 100")
    from moeserve.checkpoint.source import Checkpoint

    checkpoint = Checkpoint.open(model, revision)
    from moeserve.frontends.transformers import text

    tokenizer, limit = text.load_tokenizer(checkpoint), text.context_length(checkpoint)
    inputs = text.encode_prompt(tokenizer, prompt, chat, limit)
    tokens = min(max_tokens, limit - inputs["input_ids"].shape[1])
    with shared.frontend(checkpoint, connect, route, quant=quant, shards=shards, tp=tp) as built:
        text.stream_answer(built, tokenizer, inputs, tokens, temperature)
