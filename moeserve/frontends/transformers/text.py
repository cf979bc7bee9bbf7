"""Text in and out: the tokenizer, and streamed generation."""

import sys
from typing import Any

from transformers import AutoTokenizer, TextStreamer

from moeserve.checkpoint import hub
from moeserve.checkpoint.files import CONFIG
from moeserve.checkpoint.source import Checkpoint
from moeserve.errors import CheckpointError, InvalidRequest
from moeserve.frontends.transformers.model import architecture_of


def load_tokenizer(checkpoint: Checkpoint) -> Any:
    files, config = checkpoint.files, architecture_of(checkpoint)[1]
    # Without a network, transformers would retry each file that the model lacks for half a minute.
    offline = files.commit is None or not hub.may_have(files.model, files.commit, CONFIG)
    try:
        tokenizer = AutoTokenizer.from_pretrained(
            files.model,
            revision=files.commit,
            config=config,
            trust_remote_code=False,
            local_files_only=offline,
        )
    except (OSError, ValueError) as error:
        raise CheckpointError(f"cannot load the tokenizer of {files.model}: {error}") from error
    # Given no files, transformers makes up a tokenizer that knows only its special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise CheckpointError(f"{files.model} has no tokenizer files")
    return tokenizer


def context_length(checkpoint: Checkpoint) -> int:
    config = architecture_of(checkpoint)[1].get_text_config()
    return getattr(config, "max_position_embeddings", sys.maxsize)


def encode_prompt(tokenizer: Any, prompt: str, chat: bool, limit: int) -> Any:
    if not prompt.strip():
        raise InvalidRequest("the prompt is empty")
    if any("\ud800" <= character <= "\udfff" for character in prompt):
        raise InvalidRequest("the prompt is not valid UTF-8")
    if chat and tokenizer.chat_template:
        inputs = tokenizer.apply_chat_template(
            [{"role": "user", "content": prompt}], add_generation_prompt=True, return_tensors="pt"
        )
    else:
        inputs = tokenizer(prompt, return_tensors="pt", return_token_type_ids=False)
    if (length := inputs["input_ids"].shape[1]) >= limit:
        raise InvalidRequest(f"the prompt has {length} tokens; the model's context holds {limit}")
    return inputs


def stream_answer(model: Any, tokenizer: Any, inputs: Any, tokens: int, temperature: float) -> None:
    """Print up to `tokens` tokens as they come."""
    sampling = {"do_sample": True, "temperature": temperature} if temperature else {}
    model.generate(
        **inputs.to(model.device),
        **{"do_sample": False, **sampling},
        max_new_tokens=tokens,
        streamer=TextStreamer(
            tokenizer,
            skip_prompt=True,
            skip_special_tokens=True,
            clean_up_tokenization_spaces=False,
        ),
    )
