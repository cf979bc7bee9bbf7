"""Real vLLM processes: on a CPU from .tools/vllm, on a GPU from this environment."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from multiprocessing import Pipe
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

import torch

from tests.frontends.logits import logits_of, prompts, typical_error
from tests.miniatures import VOCABULARY

VENV = Path(__file__).parents[2] / ".tools/vllm"
ENVIRONMENT = {
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_MLA_DISABLE": "1",  # latent attention needs kernels of its own
}
OPTIONS = {
    "dtype": "bfloat16",
    "max_model_len": 256,
    "max_num_seqs": 8,
    "max_num_batched_tokens": 256,
    "max_logprobs": -1,
    "kv_cache_memory_bytes": 128 << 20,
    "enable_prefix_caching": False,
    "kernel_config": {"enable_jit_warmup": False},
}
CPU_ENVIRONMENT = ENVIRONMENT | {
    "VLLM_TARGET_DEVICE": "cpu",
    "TRITON_INTERPRET": "1",
    "CUDA_VISIBLE_DEVICES": "",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_CPU_SIM_MULTI_NUMA": "0",  # set at all, it lets ranks share a NUMA node
    "OMP_NUM_THREADS": "1",
}
CPU_OPTIONS = OPTIONS | {
    "enforce_eager": True,
    "compilation_config": {"custom_ops": ["none"]},
}
GPU_ENVIRONMENT = ENVIRONMENT | {"VLLM_USE_DEEP_GEMM": "0", "VLLM_USE_FLASHINFER_SAMPLER": "0"}
GPU_OPTIONS = OPTIONS | {"attention_backend": "TRITON_ATTN", "gpu_memory_utilization": 0.05}


class EngineError(Exception):
    pass


class Process:
    def __init__(self, command, environment, log, **options):
        self.log = log
        with log.open("w") as output:
            self.process = subprocess.Popen(
                command,
                env=os.environ | environment,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
                **options,
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        print(self.log.read_text()[-6000:])


class Engine(Process):
    """`vllm.LLM`. Without an address it is stock vLLM."""

    def __init__(self, log, address, gpu=False, **environment):
        self._connection, theirs = Pipe()
        self._options = (GPU_OPTIONS if gpu else CPU_OPTIONS) | {"skip_tokenizer_init": True}
        python = sys.executable if gpu else VENV / "bin/python"
        command = [python, "-P", Path(__file__).with_name("vllm_driver.py"), str(theirs.fileno())]
        environment |= GPU_ENVIRONMENT if gpu else CPU_ENVIRONMENT
        environment |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "MOESERVE_ADDRESS": address or ""}
        super().__init__(command, environment, log, pass_fds=[theirs.fileno()])
        theirs.close()

    def call(self, method, **arguments):
        self._connection.send((method, arguments))
        result, error = self._connection.recv()
        if error:
            raise EngineError(error)
        return result

    def load(self, model, environment=(), method="load", **options):
        options = self._options | options
        return self.call(method, model=str(model), environment=dict(environment), **options)

    def generate(self, count=3, tokens=6, **options):
        return self.call("generate", prompts=prompts(count).tolist(), tokens=tokens, **options)


def error_against(model, answers):
    """How far vLLM's log-probabilities for `prompts()` are from a transformers model's."""
    tokens, logprobs = (torch.tensor(each) for each in zip(*answers, strict=True))
    sequences = torch.cat([prompts(len(tokens)), tokens[:, :-1]], dim=1)
    return typical_error(logprobs, logits_of(model, sequences)[:, -tokens.shape[1] :])


class Server(Process):
    """`vllm serve`, told about the pool by nothing but `MOESERVE_ADDRESS`."""

    def __init__(self, log, model, address, **options):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        command = [VENV / "bin/vllm", "serve", model, "--host=127.0.0.1", f"--port={self.port}"]
        for name, value in (CPU_OPTIONS | options).items():
            flag = name.replace("_", "-")
            if isinstance(value, bool):
                command.append(f"--{flag}" if value else f"--no-{flag}")
            else:
                command.append(f"--{flag}={value if isinstance(value, str) else json.dumps(value)}")
        super().__init__(command, CPU_ENVIRONMENT | {"MOESERVE_ADDRESS": address}, log)

    def post(self, path, headers=(), **body):
        while "Application startup complete" not in self.log.read_text():
            assert self.process.poll() is None, "vllm serve ended"
            time.sleep(0.2)
        request = Request(
            f"http://127.0.0.1:{self.port}{path}",
            json.dumps(body).encode(),
            {"Content-Type": "application/json", **dict(headers)},
        )
        with build_opener(ProxyHandler({})).open(request) as response:
            return json.load(response)

    def generate(self, count=3, tokens=6, headers=()):
        """As `Engine.generate`."""
        choices = self.post(
            "/v1/completions",
            headers,
            prompt=prompts(count).tolist(),
            max_tokens=tokens,
            temperature=0,
            ignore_eos=True,
            logprobs=VOCABULARY,
            return_tokens_as_token_ids=True,
        )["choices"]
        return [
            (
                [int(token.removeprefix("token_id:")) for token in each["tokens"]],
                [
                    [step[f"token_id:{i}"] for i in range(len(step))]
                    for step in each["top_logprobs"]
                ],
            )
            for each in (choice["logprobs"] for choice in choices)
        ]
