"""Hosts in network namespaces, joined by a bridge that this process can reach too. Needs root."""

import os
import signal
import subprocess
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass


def ip(*arguments):
    return subprocess.run(["ip", *arguments], check=True, capture_output=True, text=True).stdout


@dataclass(frozen=True)
class Host:
    name: str
    address: str

    def command(self, *arguments):
        return ["ip", "netns", "exec", self.name, *map(str, arguments)]

    def start(self, *arguments, **options):
        return subprocess.Popen(self.command(*arguments), **options)

    def power_off(self):
        """Kill all that runs here."""
        while pids := ip("netns", "pids", self.name).split():
            for pid in pids:
                with suppress(ProcessLookupError):
                    os.kill(int(pid), signal.SIGKILL)

    @contextmanager
    def cut_off(self, *others):
        """Silently drop packets from `others`, or from everyone; no TCP exchange survives that."""
        addresses = "{" + ", ".join(others) + "}" if others else f"!= {self.address}"
        rules = f"""table ip cut {{
            chain in {{ type filter hook input priority 0; iif != lo ip saddr {addresses} drop; }}
        }}"""
        subprocess.run(self.command("nft", "-f", "-"), input=rules, text=True, check=True)
        try:
            yield
        finally:
            subprocess.run(self.command("nft", "delete", "table", "ip", "cut"), check=True)


@dataclass(frozen=True)
class Network:
    hosts: list[Host]
    address: str  # this process's own


@contextmanager
def network(count):
    """The hosts have no route beyond their subnet, which lies in the range kept for tests."""
    pid = os.getpid()
    bridge, subnet = f"moe{pid}", f"198.{18 + pid // 256 % 2}.{pid % 256}"
    with ExitStack() as stack:
        ip("link", "add", bridge, "type", "bridge")
        stack.callback(ip, "link", "delete", bridge)
        ip("address", "add", f"{subnet}.254/24", "dev", bridge)
        ip("link", "set", bridge, "address", "02:00:00:00:00:fe", "up")  # or it follows its ports
        hosts = [Host(f"{bridge}-{n}", f"{subnet}.{n}") for n in range(1, count + 1)]
        for host in hosts:
            ip("netns", "add", host.name)
            stack.callback(ip, "netns", "delete", host.name)
            stack.callback(host.power_off)
            ip("link", "add", host.name, "type", "veth", "peer", "eth0", "netns", host.name)
            stack.callback(ip, "link", "delete", host.name)
            ip("link", "set", host.name, "master", bridge, "up")
            ip("-n", host.name, "address", "add", f"{host.address}/24", "dev", "eth0")
            ip("-n", host.name, "link", "set", "eth0", "up")
            ip("-n", host.name, "link", "set", "lo", "up")
        yield Network(hosts, f"{subnet}.254")
