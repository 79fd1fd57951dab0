"""Runs a command on several hosts made of network namespaces, each with its own host name and /dev/shm. Needs root.

python scripts/hosts.py [--hosts 2] [--rate 1gbit] [--delay 0.001] COMMAND...

The command gets MASTER_ADDR, NODE_RANK and NNODES, and torchrun takes its place from them.
"""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

_SETUP = (
    'hostname "$1" && mount -t tmpfs -o "$2" tmpfs /dev/shm && mount --bind "$3" /etc/hosts && '
    'mount --bind "$4" /etc/nsswitch.conf && shift 4 && exec "$@"'
)
_LONG_FRAME = 65000
OWN_PROCESSES = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc"]


class Hosts:
    """Hosts on one switch. Their addresses are reserved for examples, and cannot be reached from outside them."""

    def __init__(
        self, stack: contextlib.ExitStack, folder: Path, count: int = 2, version: int = 4, delay: float = 0.0
    ) -> None:
        """`version` is IP's. What a host sends is late by `delay` seconds."""
        self.folder = folder
        self.addresses = [f"192.0.2.{node + 1}" if version == 4 else f"2001:db8::{node + 1}" for node in range(count)]
        *self.names, switch = (f"compmodel-{os.getpid()}-{folder.name}-{node}" for node in range(count + 1))
        for name in (*self.names, switch):
            subprocess.run(["ip", "netns", "add", name], check=True, capture_output=True)
            stack.callback(subprocess.run, ["ip", "netns", "delete", name])
        self._switch = switch
        _configure("ip", switch, "link add bridge up type bridge mcast_snooping 0")
        for node, address in enumerate(self.addresses):
            if delay:
                self._add_slow_link(stack, node, delay)
            else:
                _configure("ip", switch, f"link add port{node} up type veth peer eth0 netns {self.names[node]}")
            self.plug(node)
            prefix = "/24 dev eth0" if version == 4 else "/64 dev eth0 nodad"
            for command in ("link set lo up", f"address add {address}{prefix}", "link set eth0 up"):
                self.ip(node, command)
        # Names are resolved from a file alone, so that nothing asks a name server.
        (folder / "nsswitch.conf").write_text("hosts: files\npasswd: files\ngroup: files\n")

    def _add_slow_link(self, stack: contextlib.ExitStack, node: int, delay: float) -> None:
        relay = [sys.executable, str(Path(__file__).with_name("delay.py")), str(delay), "eth0", f"port{node}"]
        process = stack.enter_context(
            subprocess.Popen(["ip", "netns", "exec", self._switch, *relay], stdout=subprocess.PIPE)
        )
        stack.callback(process.kill)
        assert process.stdout and process.stdout.readline()
        # Long frames, so that the relay is not the limit.
        _configure("ip", self._switch, f"link set port{node} up mtu {_LONG_FRAME}")
        _configure("ip", self._switch, f"link set eth0 mtu {_LONG_FRAME} netns {self.names[node]}")

    def plug(self, node: int) -> None:
        """Connect a host to the switch."""
        _configure("ip", self._switch, f"link set port{node} master bridge")

    def unplug(self, node: int) -> None:
        """Make a host silent, as a power cut does: no one gets a reset."""
        _configure("ip", self._switch, f"link set port{node} nomaster")

    def split_off(self, nodes: list[int]) -> None:
        """Move some hosts to a switch of their own."""
        _configure("ip", self._switch, "link add island up type bridge mcast_snooping 0")
        for node in nodes:
            _configure("ip", self._switch, f"link set port{node} master island")

    def ip(self, node: int, command: str, program: str = "ip") -> None:
        """Run `ip`, or `tc`, on a host."""
        _configure(program, self.names[node], command)

    def limit(self, node: int, rate: str) -> None:
        """Limit what a host sends."""
        self.ip(node, f"qdisc add dev eth0 root tbf rate {rate} burst 128kb latency 50ms", program="tc")

    def on(
        self, node: int, command: list[str], name: str | None = None, shm: str = "size=64m", like_debian: bool = False
    ) -> list[str]:
        """`command`, made to run on a host. Debian resolves a host's own name to a loopback address."""
        known = [
            f"{'127.0.1.1' if like_debian and other == node else address} node{other}\n"
            for other, address in enumerate(self.addresses)
        ]
        hosts = self.folder / f"hosts{node}-{like_debian}"
        hosts.write_text("127.0.0.1 localhost\n" + "".join(known))
        isolate = ["ip", "netns", "exec", self.names[node], "unshare", "--mount", "--uts", "sh", "-c", _SETUP, "sh"]
        return [*isolate, name or f"node{node}", shm, str(hosts), str(self.folder / "nsswitch.conf"), *command]


def _configure(program: str, namespace: str, command: str) -> None:
    subprocess.run([program, "-n", namespace, *command.split()], check=True)


def main() -> int:
    """Returns the first failure's exit code."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--hosts", type=int, default=2)
    parser.add_argument("--rate", help="each host's link, such as 1gbit. The default is no limit.")
    parser.add_argument("--delay", type=float, default=0.0, help="seconds that each packet takes, one way")
    parser.add_argument("command", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    for number in (signal.SIGTERM, signal.SIGHUP):  # By default these would leave the ranks and the hosts behind.
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    with contextlib.ExitStack() as stack:
        hosts = Hosts(
            stack, Path(stack.enter_context(tempfile.TemporaryDirectory())), options.hosts, delay=options.delay
        )
        running = []
        for node in range(options.hosts):
            if options.rate:
                hosts.limit(node, options.rate)
            place = {"MASTER_ADDR": "node0", "NODE_RANK": str(node), "NNODES": str(options.hosts)}
            environment = {**os.environ, **place, **{f"PET_{name}": value for name, value in place.items()}}
            environment.pop("GLOO_SOCKET_IFNAME", None)
            command = hosts.on(node, [*OWN_PROCESSES, *options.command], like_debian=True)
            running.append(stack.enter_context(subprocess.Popen(command, env=environment)))
            stack.callback(running[-1].kill)
        return next((code for process in running if (code := process.wait())), 0)


if __name__ == "__main__":
    sys.exit(main())
