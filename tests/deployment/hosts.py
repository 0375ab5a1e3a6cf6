"""Stand-ins for containers: network namespaces on a bridge of their own, with no route beyond it.

A command also gets its own host name, processes, /etc/hosts and /srv, through namespaces that end with it.
"""

import shlex
import shutil
import subprocess
import uuid
from contextlib import ExitStack, contextmanager

import pytest

_ISOLATED = ["unshare", "--mount", "--uts", "--pid", "--fork", "--mount-proc", "--kill-child"]


class Network:
    def __init__(self, prefix, folder):
        self.prefix, self.folder = prefix, folder

    def command(self, host, service, arguments):
        """What runs `arguments` on `host`, with the volumes, folder and environment of a Compose service."""
        steps = [["hostname", host], ["mount", "-t", "tmpfs", "none", "/srv"]]
        steps += [["mount", "--bind", str(self.folder / name), f"/etc/{name}"] for name in ("hosts", "resolv.conf")]
        for volume in service.get("volumes", ()):
            assert volume["type"] == "bind" and volume["target"].startswith("/srv/")
            mode = "bind,ro" if volume.get("read_only") else "bind"
            steps += [["mkdir", volume["target"]], ["mount", "-o", mode, volume["source"], volume["target"]]]
        variables = [f"{name}={value}" for name, value in service.get("environment", {}).items()]
        steps += [["cd", service.get("working_dir", "/")], ["exec", "env", *variables, *arguments]]
        script = " && ".join(map(shlex.join, steps))
        return ["ip", "netns", "exec", f"{self.prefix}-{host}", *_ISOLATED, "sh", "-c", script]


@contextmanager
def network(hosts, folder):
    """Skips the test where this is not allowed."""
    if missing := [program for program in ("ip", "unshare") if not shutil.which(program)]:
        pytest.skip(f"network namespaces need {missing[0]}, from iproute2 and util-linux")
    made = Network(f"dmlx-{uuid.uuid4().hex[:8]}", folder)
    addresses = {host: f"192.0.2.{number}" for number, host in enumerate(hosts, 1)}  # a range that is never routed
    (folder / "hosts").write_text(
        "".join(f"{address} {host}\n" for host, address in {"localhost": "127.0.0.1", **addresses}.items())
    )
    (folder / "resolv.conf").write_text("")
    with ExitStack() as removals:
        try:
            _connect(made.prefix, addresses, removals)
            _run(made.command(hosts[0], {}, ["true"]))
        except subprocess.CalledProcessError as error:
            pytest.skip(f"namespaces cannot be made here: {error.stderr.strip()}")
        yield made


def _connect(prefix, addresses, removals):
    for host in ["switch", *addresses]:
        _ip(f"netns add {prefix}-{host}")
        removals.callback(_ip, f"netns delete {prefix}-{host}")
    _ip(f"-n {prefix}-switch link add name bridge0 up type bridge")
    for number, (host, address) in enumerate(addresses.items()):
        _ip(f"-n {prefix}-switch link add name port{number} type veth peer name eth0 netns {prefix}-{host}")
        _ip(f"-n {prefix}-switch link set dev port{number} master bridge0 up")
        _ip(f"-n {prefix}-{host} address add {address}/24 dev eth0")
        for interface in ("eth0", "lo"):
            _ip(f"-n {prefix}-{host} link set dev {interface} up")


def _ip(arguments):
    _run(["ip", *arguments.split()])


def _run(command):
    subprocess.run(command, check=True, capture_output=True, text=True)
