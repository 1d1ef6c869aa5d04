"""How the ranks find one another, and which network interface leads to the others."""

import ipaddress
import json
import os
import socket
import time
import uuid
from contextlib import suppress
from dataclasses import astuple, dataclass
from datetime import timedelta
from typing import Any

import psutil
import torch.distributed as dist

from mindtrain.backends.launcher import Launch
from mindtrain.errors import ConfigError, PeerError

INTERFACE = "GLOO_SOCKET_IFNAME"
_SECONDS_BETWEEN_TRIES = 0.05


@dataclass(frozen=True)
class Member:
    host: str
    address: str  # from which it reaches the first host
    card: str  # a UUID, where tasks could have been given the same card

    @property
    def is_on_loopback(self) -> bool:
        return ipaddress.ip_address(self.address).is_loopback


@dataclass(frozen=True)
class Meeting:
    store: Any  # it has no keys from an earlier start of the job
    members: list[Member]
    address: str  # at which the others reach this rank


def _meeting_place() -> tuple[str, int]:
    if missing := [name for name in ("MASTER_ADDR", "MASTER_PORT") if not os.environ.get(name)]:
        raise ConfigError(f"RANK and WORLD_SIZE are set, so set {' and '.join(missing)} too.")
    return os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])


def _serves_the_store(launch: Launch) -> bool:
    return launch.rank == 0 and not _is_torchruns_store()


def _is_torchruns_store() -> bool:
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


def no_store_message(launch: Launch, reason: str) -> str:
    host, port = _meeting_place()
    if _serves_the_store(launch):
        return (
            f"Rank 0 cannot listen at {host}:{port} ({reason}). Set MASTER_ADDR to its host, and "
            "MASTER_PORT to a port that is free there."
        )
    return (
        f"rank 0 does not answer at {host}:{port} ({reason}). Look at its output. MASTER_ADDR must "
        "name its host, and MASTER_PORT be open there, and not another program's. --rank-timeout "
        "gives it longer."
    )


def meet(launch: Launch, card: str, timeout: float) -> Meeting:
    """Waits for every rank, and names those that do not come."""
    host, port = _meeting_place()
    deadline = time.monotonic() + timeout
    store, address = _open_store(host, port, launch, timeout)
    me = Member(socket.gethostname(), address, card)
    store, members = _roll_call(store, me, launch, deadline)
    if absent := [str(rank) for rank in range(launch.size) if rank not in members]:
        time.sleep(1)  # so that the others, too, learn who is absent before the store closes
        raise PeerError(
            f"rank {', '.join(absent)} of {launch.size} did not join at {host}:{port} within "
            f"{timeout:g} s. Look at its output. Every task must run the same command, with the "
            "same MASTER_ADDR and MASTER_PORT. --rank-timeout gives them longer."
        )
    everyone = [members[rank] for rank in range(launch.size)]
    # The first host's own name often leads to loopback there, which no other host can reach.
    if me.is_on_loopback and (remote := next((m for m in everyone if not m.is_on_loopback), None)):
        address = _own_address_towards(remote.address)
    return Meeting(store, everyone, address)


def _open_store(host: str, port: int, launch: Launch, timeout: float) -> tuple[Any, str]:
    options: dict[str, Any] = {"timeout": timedelta(seconds=timeout), "wait_for_workers": False}
    server = None
    if _serves_the_store(launch):
        try:
            server = dist.TCPStore(host, port, is_master=True, multi_tenant=True, **options)
        except dist.DistError as error:
            raise ConfigError(no_store_message(launch, str(error).splitlines()[0])) from None
    deadline = time.monotonic() + timeout
    while True:  # torch's own retries print a stack trace each, and overrun their time
        try:
            with socket.create_connection((host, port), timeout) as probe:
                address = probe.getsockname()[0]
            return server or dist.TCPStore(host, port, **options), address
        except dist.DistError as error:  # torch has tried for the whole timeout
            raise PeerError(no_store_message(launch, str(error).splitlines()[0])) from None
        except OSError as error:
            has_gone = _is_torchruns_store() and isinstance(error, ConnectionRefusedError)
            if has_gone or time.monotonic() > deadline:
                raise PeerError(no_store_message(launch, error.strerror or str(error))) from None
            time.sleep(_SECONDS_BETWEEN_TRIES)


def _roll_call(
    store: Any, me: Member, launch: Launch, deadline: float
) -> tuple[Any, dict[int, Member]]:
    """Returns a store for this start of the job, and the ranks that came before the deadline.

    torchrun's store outlives a restart, and still holds the addresses of the ranks that died.
    So each rank asks rank 0 for a prefix under a fresh key, which no earlier answer can have.
    """
    key, fresh, members = uuid.uuid4().hex, None, {launch.rank: me}
    with suppress(dist.DistError):  # rank 0 has given up, and closed its store
        store.set(f"mindtrain/asks/{launch.rank}", key)
        if launch.rank == 0:
            store.set(f"mindtrain/answer/{key}", key)
        while len(members) < launch.size and time.monotonic() < deadline:
            time.sleep(_SECONDS_BETWEEN_TRIES)
            if fresh is None and store.check([f"mindtrain/answer/{key}"]):
                fresh = dist.PrefixStore(store.get(f"mindtrain/answer/{key}").decode(), store)
                fresh.set(f"member/{launch.rank}", json.dumps(astuple(me)))
            for rank in set(range(launch.size)) - members.keys() if fresh else ():
                if fresh and fresh.check([f"member/{rank}"]):
                    members[rank] = Member(*json.loads(fresh.get(f"member/{rank}")))
                elif launch.rank == 0 and store.check([f"mindtrain/asks/{rank}"]):
                    asked = store.get(f"mindtrain/asks/{rank}").decode()
                    store.set(f"mindtrain/answer/{asked}", key)
    # Without an answer, all that this rank knows is that rank 0 is absent.
    return fresh, members if fresh else dict.fromkeys(range(1, launch.size), me)


def choose_interface(meeting: Meeting) -> None:
    """By itself gloo listens where the host's name resolves to, which is often loopback."""
    interfaces = psutil.net_if_addrs()
    given = os.environ.get(INTERFACE)
    if given and (unknown := set(given.split(",")) - interfaces.keys()):
        raise PeerError(
            f"{INTERFACE} names {', '.join(sorted(unknown))}, and {socket.gethostname()} has only "
            f"{', '.join(interfaces)}. Set it to one of those, or unset it."
        )
    if not (given or all(member.is_on_loopback for member in meeting.members)):
        for name, addresses in interfaces.items():
            if any(entry.address == meeting.address for entry in addresses):
                os.environ[INTERFACE] = name


def serve_store(address: str) -> tuple[Any, tuple[str, int]]:
    """A new store on a free port, and where to reach it."""
    listener = socket.create_server((address, 0), family=_family(address))
    place = address, listener.getsockname()[1]
    options: dict[str, Any] = {"wait_for_workers": False, "master_listen_fd": listener.detach()}
    return dist.TCPStore(*place, is_master=True, **options), place


def lasting_store(meeting: Meeting, rank: int, timeout: timedelta) -> Any:
    """One that rank 0 serves. torchrun's goes with torchrun, and the ranks may have yet to save."""
    if rank == 0:
        store, place = serve_store(meeting.address)
        store.set_timeout(timeout)
        meeting.store.set("store", json.dumps(place))
        return store
    host, port = json.loads(meeting.store.get("store"))
    return dist.TCPStore(host, port, timeout=timeout)


def _family(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def _own_address_towards(address: str) -> str:
    with socket.socket(_family(address), socket.SOCK_DGRAM) as probe:
        probe.connect((address, 1))  # this looks up the route, and sends nothing
        return probe.getsockname()[0]
