"""Test hosts: network namespaces on a bridge that has a namespace of its own."""

import os
import subprocess


def ip(*arguments):
    subprocess.run(["ip", *arguments], check=True, capture_output=True)


class Network:
    def __init__(self):
        self.names = []
        self.hub = self._add_namespace("hub")
        ip("-n", self.hub, "link", "add", "bridge0", "type", "bridge")
        ip("-n", self.hub, "address", "add", f"{self.hub_address}/24", "dev", "bridge0")
        ip("-n", self.hub, "link", "set", "bridge0", "up")

    hub_address = "10.77.0.1"

    @staticmethod
    def enter(namespace):
        return ("ip", "netns", "exec", namespace)

    def add_host(self):
        """Returns the host's namespace and address."""
        number = len(self.names) + 1
        host, address = self._add_namespace(f"host{number}"), f"10.77.0.{number}"
        port = self._port(host)
        ip("-n", self.hub, "link", "add", port, "type", "veth", "peer", "eth0", "netns", host)
        ip("-n", self.hub, "link", "set", port, "master", "bridge0", "up")
        ip("-n", host, "address", "add", f"{address}/24", "dev", "eth0")
        ip("-n", host, "link", "set", "eth0", "up")
        return host, address

    def set_plugged(self, host, plugged):
        """Packets vanish without a word, as when a switch fails."""
        bridge = ("master", "bridge0") if plugged else ("nomaster",)
        ip("-n", self.hub, "link", "set", self._port(host), *bridge)

    def set_cut(self, first, second, cut):
        """The same between two hosts, which both still reach the hub."""
        for host in (first, second):
            port = ("dev", self._port(host), "type", "bridge_slave")
            ip("-n", self.hub, "link", "set", *port, "isolated", "on" if cut else "off")

    def close(self):
        for name in self.names:
            ip("netns", "delete", name)

    def _port(self, host):
        return f"port{self.names.index(host)}"

    def _add_namespace(self, label):
        name = f"ddp-{os.getpid()}-{label}"
        ip("netns", "add", name)
        self.names.append(name)
        ip("-n", name, "link", "set", "lo", "up")
        return name
