"""The process that answers a mailbox by calling the pool."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from dataclasses import astuple
from functools import lru_cache

import torch

from moeserve.client import Client
from moeserve.errors import Error, Unavailable
from moeserve.frontends.handoff.mailbox import LAYER, REPLY, REQUEST, TOKENS, Capacity, Mailbox
from moeserve.frontends.target import Target

SPIN = 0.05  # seconds of polling after a reply: longer than the gap between two decoding steps
NAP = 0.0005  # seconds between polls after that


class Relay:
    """The frontend's handle on a relay. However the relay ends, the GPU's wait is released."""

    def __init__(self, target: Target, capacity: Capacity) -> None:
        fd = os.memfd_create("moeserve-mailbox")
        try:
            self.mailbox = Mailbox(fd, capacity)
            arguments = json.dumps([fd, astuple(capacity), astuple(target)])
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, arguments],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                pass_fds=[fd],
                text=True,
            )
        finally:
            os.close(fd)
        assert self.process.stdout is not None
        self.failure: str | None = None
        if (line := self.process.stdout.readline().strip()) != "ready":
            self.close()
            raise Unavailable(line or f"the relay ended with status {self.process.returncode}")
        threading.Thread(target=self._watch, name="moeserve-relay", daemon=True).start()

    def close(self) -> None:
        self.failure = self.failure or "the relay is closed"
        self.process.kill()
        self.process.wait()

    def _watch(self) -> None:
        assert self.process.stdout is not None
        said, status = self.process.stdout.read().strip(), self.process.wait()
        if not said and not self.failure:
            said = f"the relay process ended with status {status}"
            print(f"moeserve: {said}", file=sys.stderr, flush=True)
        self.failure = self.failure or said
        self.mailbox.fail()


def answer(mailbox: Mailbox, client: Client) -> None:
    words, rows = mailbox.words, lru_cache(maxsize=1024)(mailbox.rows)
    while True:
        spin_until = time.monotonic() + SPIN
        while not words[REQUEST]:
            if time.monotonic() > spin_until:
                time.sleep(NAP)
        words[REQUEST] = 0
        hidden, ids, weights, out = rows(words[TOKENS])
        client.forward(words[LAYER], hidden, ids, weights, out=out)
        words[REPLY] = 1


def _exit_with_frontend() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(0)


def main() -> None:
    # A frontend that is told to stop still needs its experts while it drains.
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, signal.SIG_IGN)
    threading.Thread(target=_exit_with_frontend, daemon=True).start()
    torch.set_num_threads(1)
    fd, capacity, target = json.loads(sys.argv[1])
    mailbox = Mailbox(fd, Capacity(*capacity))
    try:
        client = Target(*target).connect()
        print("ready", flush=True)
        answer(mailbox, client)
    except Error as error:
        print(f"moeserve: {error}", file=sys.stderr, flush=True)
        print(error, flush=True)
    finally:
        mailbox.fail()


if __name__ == "__main__":
    main()
