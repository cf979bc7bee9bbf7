"""What keeps a pool alive."""

import logging
import threading
from contextlib import suppress
from dataclasses import replace
from typing import Any
from uuid import uuid4

import ray
from ray.exceptions import ActorDiedError, GetTimeoutError, RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from moeserve.cluster.controller import Controller
from moeserve.cluster.job import CONTROLLER, Job, as_error
from moeserve.cluster.link import ANSWER_S, call
from moeserve.cluster.runtime import embedded_is_dead, in_touch, own_node
from moeserve.errors import Error, Unavailable

logger = logging.getLogger(__name__)

_BEAT_S = 0.5
_START_S = 120  # for a new controller's first answer
_RELEASE_S = 20
_STRANDED = (
    "Ray has lost the node that this service was attached to; start it again. "
    "With --name it takes over the shards that are still running"
)


class Keeper:
    """Starts the pool's controller, or joins it, and replaces it when it dies or freezes.

    The controller dies with the keeper that started it. Shards outlive both by `linger` seconds,
    in which another keeper can take over; so a pool whose service was deleted frees its devices.
    """

    def __init__(self, job: Job) -> None:
        self._job = job
        self._id = uuid4().hex
        self._controller: Any = None
        self._failure: Error | None = None  # ends the keeping
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._keep, name="keeper", daemon=True)
        self._thread.start()

    def namespace(self) -> str:
        return self._job.namespace

    def resize(self, shards: int) -> None:
        """Change the settings' count. The controller works towards it until it is reached."""
        self._job = replace(self._job, settings=replace(self._job.settings, shards=shards))

    def status(self) -> dict[str, Any]:
        try:
            return call(self._controller, "status")
        except Unavailable:
            return {"ready": False, "error": self._failure and str(self._failure), "shards": []}

    def problem(self) -> Error | None:
        with suppress(Unavailable):
            return call(self._controller, "problem")
        return self._failure

    def wait(self) -> None:
        while not self._closed.wait(_BEAT_S):  # an endless wait would miss signals on other threads
            if embedded_is_dead():
                self._failure = Unavailable("the embedded Ray was killed; start the service again")
            if self._failure:
                raise self._failure

    def close(self) -> None:
        """End the shards now, unless another keeper has them too."""
        self._closed.set()
        if not embedded_is_dead():
            self._thread.join(ANSWER_S)
            with suppress(Unavailable):
                call(self._controller, "release", self._id, timeout=_RELEASE_S)
        self._controller = None  # Ray ends an actor when its owner's last handle goes

    def _keep(self) -> None:
        told = None
        patience: float = _START_S
        while not self._closed.is_set() and not self._failure:
            try:
                if self._controller is None:
                    if not ray.is_initialized() or not own_node()["Alive"]:
                        self._failure = Unavailable(_STRANDED)
                        return
                    self._controller, patience = self._start_controller(), _START_S
                job = self._job
                beat = self._controller.keep.remote(self._id, None if job is told else job)
                if self._answered(beat, patience):
                    told, patience = job, job.settings.frozen_after
                elif not self._closed.is_set():
                    self._end_silent_controller()
            except (RayError, OSError, ValueError) as error:
                logger.warning("the controller is gone (%s); replacing it", type(error).__name__)
                self._controller = None
                if isinstance(error, ActorDiedError) and error.actor_init_failed:
                    self._failure = as_error(error)
            self._closed.wait(_BEAT_S)

    def _end_silent_controller(self) -> None:
        if in_touch():
            logger.warning("the controller is silent; replacing it")
            ray.kill(self._controller)
            self._controller = None
        elif not own_node()["Alive"]:
            self._controller = None

    def _answered(self, answer: Any, seconds: float) -> bool:
        while (seconds := seconds - 1) >= 0:  # in ticks: a pause of this process does not count
            with suppress(GetTimeoutError):
                ray.get(answer, timeout=1)
                return True
            if self._closed.is_set():
                break
        return False

    def _start_controller(self) -> Any:
        here = ray.get_runtime_context().get_node_id()
        actor = ray.remote(Controller).options(
            name=CONTROLLER,
            namespace=self._job.namespace,
            get_if_exists=True,
            num_cpus=0,
            scheduling_strategy=NodeAffinitySchedulingStrategy(here, soft=False),
        )
        return actor.remote(self._job)
