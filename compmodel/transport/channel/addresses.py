"""Chooses the one address at which a rank listens: that of the interface which reaches the job's other hosts."""

import ipaddress
import socket
from collections.abc import Sequence

import psutil

_Interface = ipaddress.IPv4Interface | ipaddress.IPv6Interface


def own_addresses(interface: str | None) -> list[str]:
    """This host's addresses and prefixes: loopback's, and the named interface's or else all. The likeliest is first."""
    usable = [interface] if interface else [name for name, state in psutil.net_if_stats().items() if state.isup]
    found = list[_Interface]()
    for name, addresses in psutil.net_if_addrs().items():
        for each in addresses:
            if each.family in (socket.AF_INET, socket.AF_INET6) and each.netmask:
                address = ipaddress.ip_interface(
                    f"{each.address}/{int(ipaddress.ip_address(each.netmask)).bit_count()}"
                )
                found += [address] * (name in usable or address.is_loopback)
    found.sort(key=lambda each: (each.is_loopback, each.is_link_local, each.version))
    return [str(each) for each in found if interface or each.is_loopback or not each.is_link_local]


def choose_address(mine: Sequence[str], everyones: Sequence[Sequence[str]]) -> str:
    """Each rank's addresses are from `own_addresses`. Raises `OSError` if this one has none that could serve."""
    own = list(map(ipaddress.ip_interface, mine))
    others = [
        list(map(ipaddress.ip_interface, theirs)) for theirs in {tuple(each) for each in everyones} - {tuple(mine)}
    ]
    # An address that another host has too, as that of Docker's bridge, leads nowhere.
    shared = {each.ip for theirs in others for each in theirs}
    usable = [each for each in own if each.ip not in shared] if others else sorted(own, key=lambda e: not e.is_loopback)
    if not usable:
        raise OSError("this host has no address of its own")

    def hosts_on_its_network(address: _Interface) -> int:
        return sum(any(each.ip in address.network for each in theirs) for theirs in others)

    best = max(usable, key=hosts_on_its_network)
    if others and len(usable) > 1 and not hosts_on_its_network(best):  # The hosts are behind routers.
        target = next((each.ip for each in min(others, key=str) if str(each) not in mine), best.ip)
        with socket.socket(socket.AF_INET if target.version == 4 else socket.AF_INET6, socket.SOCK_DGRAM) as probe:
            probe.connect((str(target), 1))  # That only looks up the route, and sends nothing.
            return str(probe.getsockname()[0])
    return str(best).partition("/")[0]
