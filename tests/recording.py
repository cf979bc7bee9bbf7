"""One layer of a trained model, with the activations and routing that real text gives it.

    python -m tests.recording FOLDER

writes a checkpoint of that layer's experts, as they were published, and `batch.safetensors`, for
a GPU machine that cannot download the model. Name FOLDER there in MOESERVE_RECORDING.
"""

import sys
from pathlib import Path
from pydoc_data.topics import topics

import torch
from safetensors.torch import save_file

from moeserve.checkpoint.source import Checkpoint
from tests import synthetic

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
LAYER = 12
TOKENS = 512


def record(folder):
    checkpoint = Checkpoint.open(MODEL)
    name = "model.layers.{}.block_sparse_moe.{}_linear.weight".format
    tensors = {name(0, s): checkpoint.read_tensor(name(LAYER, s)) for s in ("input", "output")}
    synthetic.save(Path(folder, "model"), {**checkpoint.config, "num_hidden_layers": 1}, tensors)
    save_file(_batch(), Path(folder, "batch.safetensors"))
    return Path(folder)


@torch.inference_mode()
def _batch():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)
    model.model.layers = model.model.layers[: LAYER + 1]
    batch = {}

    def keep(_, inputs, output):
        hidden, ids, weights = inputs
        batch.update(hidden=hidden, ids=ids.int(), weights=weights.float(), output=output)

    model.model.layers[LAYER].block_sparse_moe.experts.register_forward_hook(keep)
    text = AutoTokenizer.from_pretrained(MODEL)(topics["specialnames"], return_tensors="pt")
    model.model(text.input_ids[:, :TOKENS], use_cache=False)
    return {name: tensor.contiguous() for name, tensor in batch.items()}


if __name__ == "__main__":
    record(sys.argv[1])
