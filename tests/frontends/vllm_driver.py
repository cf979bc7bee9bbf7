"""Runs in vLLM's venv, and does what `engines.Engine` asks, so that one import serves many."""

import gc
import os
import sys
import traceback
from multiprocessing.connection import Connection


class Driver:
    llm = None

    def load(self, environment, **options):
        from vllm import LLM
        from vllm.distributed import cleanup_dist_env_and_memory

        if self.llm is not None:
            self.llm = None
            gc.collect()
            cleanup_dist_env_and_memory()
        os.environ.update(environment)
        self.llm = LLM(**options)

    def check(self, environment, **options):
        """Only vLLM's options, as far as they get before it starts an engine."""
        from vllm import EngineArgs

        before = dict(os.environ)
        os.environ.update(environment)
        try:
            parallel = EngineArgs(**options).create_engine_config().parallel_config
            return {
                "expert_parallel": parallel.enable_expert_parallel,
                "timeouts": [
                    parallel.distributed_timeout_seconds,
                    int(os.environ["VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS"]),
                ],
            }
        finally:
            os.environ.clear()
            os.environ.update(before)

    def generate(self, prompts, tokens, adapter=None):
        """For each prompt: the new tokens, and all log-probabilities at each of them."""
        from vllm import SamplingParams
        from vllm.lora.request import LoRARequest

        outputs = self.llm.generate(
            [{"prompt_token_ids": prompt} for prompt in prompts],
            SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, logprobs=-1),
            lora_request=adapter and LoRARequest(adapter, 1 + hash(adapter) % 10**6, adapter),
            use_tqdm=False,
        )
        return [
            (
                list(output.token_ids),
                [[step[token].logprob for token in sorted(step)] for step in output.logprobs],
            )
            for output in (each.outputs[0] for each in outputs)
        ]

    def reload(self, **options):
        self.llm.collective_rpc("reload_weights", kwargs=options)

    def parameters(self):
        def sizes(model):
            return {name: weight.numel() for name, weight in model.named_parameters()}

        return self.llm.apply_model(sizes)[0]


if __name__ == "__main__":
    from vllm.model_executor.models import registry
    from vllm.v1.sample.ops import topk_topp_triton

    registry._run_in_subprocess = lambda inspect: inspect()
    topk_topp_triton.is_supported = lambda _: False  # slow to compile, and greedy runs never use it
    driver, connection = Driver(), Connection(int(sys.argv[1]))
    while True:
        method, arguments = connection.recv()
        try:
            connection.send((getattr(driver, method)(**arguments), None))
        except Exception as error:
            traceback.print_exc()
            connection.send((None, f"{type(error).__name__}: {error}"))
