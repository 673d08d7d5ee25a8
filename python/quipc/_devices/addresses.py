"""Chooses the address at which the other ranks can reach this one.

By itself Gloo takes the address of the machine's name, which on many machines is a loopback one.
"""

import ipaddress
import socket
from typing import Any

from quipc._support.private import PrefixStore, TCPStore

_ANY_PORT = 9


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def _address_toward(host: str) -> str:
    """This machine's own, on its route to `host`. Connecting a datagram socket sends nothing."""
    family, kind, _, _, remote = socket.getaddrinfo(host, _ANY_PORT, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(remote)
        return str(probe.getsockname()[0])


def _host_of(store: Any) -> str | None:
    while isinstance(store, PrefixStore):
        store = store.underlying_store
    return store.host if isinstance(store, TCPStore) else None


def choose_address(store: Any, rank: int, count: int) -> str | None:
    """Waits for all ranks. Each reaches the store, so its route there will do, but on the store's own machine.

    None for a store that is not on the network, such as a file.
    """
    host = _host_of(store)
    mine = _address_toward(host) if host else ""
    store.set(f"address/{rank}", mine)
    everyones = [store.get(f"address/{other}").decode() for other in range(count)]
    if not all(everyones):
        return None
    elsewhere = next((address for address in everyones if not _is_loopback(address)), None)
    return _address_toward(elsewhere) if elsewhere and _is_loopback(mine) else mine
