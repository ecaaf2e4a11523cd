"""Workers that come and go, with torchft's Lighthouse to say who is there."""

import functools
import ipaddress
import os
import socket
import uuid
from collections.abc import Callable, Mapping, Set
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from typing import Any
from urllib.parse import urlsplit

from thinwire import extras as packages

packages.require("torchft", __name__)

import xxhash
from torch import nn
from torch._C._distributed_c10d import TCPStore
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torchft import Manager, ProcessGroupGloo
from torchft.coordination import LighthouseClient

from thinwire.codecs.settings import whole_setting
from thinwire.codecs.stateful import Stateful
from thinwire.codecs.trickle import Trickle
from thinwire.codecs.wrappers import CodecLike, codec_or_mode
from thinwire.collectives.elastic.meeting import View
from thinwire.collectives.interfaces import interface_towards, own_interfaces
from thinwire.collectives.transport import check_timeout
from thinwire.errors import PeerError
from thinwire.private_names import private
from thinwire.pytorch.elastic.gradients import ElasticGradients
from thinwire.pytorch.elastic.hook import ElasticHook, Options
from thinwire.pytorch.elastic.trickle import ElasticTrickle

_ANSWER = timedelta(seconds=3)  # after which the Lighthouse is asked again
_CONNECTING = timedelta(seconds=10)
_PORT = 29510


def register(
    model: nn.Module,
    codec: CodecLike | None = None,
    *,
    optimizer: Optimizer | list[Optimizer],
    lighthouse: str | None = None,
    manager: Manager | None = None,
    extras: Mapping[str, Any] | None = None,
    min_workers: int | None = None,
    name: str | None = None,
    patience: float = 30.0,
    timeout: float | None = None,
) -> ElasticHook:
    """Train `model` with whichever workers the Lighthouse knows. It joins at the first step.

    A worker is one process, or the ranks of a `DistributedDataParallel` on one machine, which all
    call this. `codec` is "trickle", None for the default, or one that keeps no state. `lighthouse`
    is its address, by default `TORCHFT_LIGHTHOUSE`; or pass a `manager` of your own.

    A newcomer gets the weights, the state of `optimizer`, and that of `extras`, such as
    `{"scheduler": scheduler}`. Nothing is exchanged among fewer than `min_workers`. The others wait
    `patience` seconds for a worker whose training has stalled. One that can reach no job for
    `timeout` seconds, by default 30 minutes, raises `PeerError`.
    """
    _check_model(model)
    chosen = codec_or_mode(codec)
    if isinstance(chosen, Stateful) or chosen == "auto":
        raise ValueError(
            f'{chosen} cannot follow a change of workers; use "trickle", the default, or a codec '
            "without feedback, momentum or low rank"
        )
    if optimizer is None or not isinstance(extras or {}, Mapping):
        raise TypeError('pass the optimizer, and any extras by name: {"scheduler": scheduler}')
    if not 0 < patience < float("inf"):
        raise ValueError(f"patience must be a positive number of seconds, not {patience}")
    coordinator: Callable[[], Any]
    if manager is None:
        url = _url(lighthouse or os.environ.get("TORCHFT_LIGHTHOUSE"))
        coordinator = functools.partial(_Lighthouse, url, name or socket.gethostname(), patience)
    elif lighthouse or name:
        raise ValueError("a manager has its own Lighthouse and name; leave those out")
    else:
        coordinator = functools.partial(_Managed, manager)
    if min_workers is None:
        min_workers = private(manager, "_min_replica_size") if manager else 1
    least = whole_setting("min_workers", min_workers, 1, 2**31)
    options = Options(coordinator, optimizer, extras or {}, least, patience, check_timeout(timeout))
    if isinstance(chosen, Trickle):
        return ElasticTrickle(model, chosen, options)
    return ElasticGradients(model, chosen, options)


def _check_model(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a torch.nn.Module, not {type(model).__name__}")
    for module in model.modules():
        if isinstance(module, FSDPModule | FullyShardedDataParallel):
            raise TypeError("a worker must hold the whole model; use DDP among its ranks")
        if isinstance(module, DistributedDataParallel):
            if module is not model:
                raise TypeError("register the DDP module itself, and not a wrapper around it")
            if type(module).__module__.startswith("torchft"):
                raise TypeError("thinwire takes the place of torchft's DDP; register its module")


def _url(given: str | None) -> str:
    if not given:
        raise ValueError('name the Lighthouse, as in lighthouse="http://first-host:29510"')
    text = given.strip()
    parts = urlsplit(text if "://" in text else f"http://{text}")
    if parts.scheme != "http" or not parts.hostname:
        raise ValueError(f'lighthouse must be like "http://first-host:29510", not {given!r}')
    host = f"[{parts.hostname}]" if ":" in parts.hostname else parts.hostname
    return f"http://{host}:{parts.port or _PORT}"


def _own_address(url: str) -> str:
    """That of gloo's interface, which is by default the one that leads to the Lighthouse."""
    interfaces = own_interfaces()
    if not os.environ.get("GLOO_SOCKET_IFNAME"):
        os.environ["GLOO_SOCKET_IFNAME"] = interface_towards(
            str(urlsplit(url).hostname), interfaces
        )
    chosen = os.environ["GLOO_SOCKET_IFNAME"].split(",")[0]
    if not interfaces.get(chosen):
        raise ValueError(
            f"GLOO_SOCKET_IFNAME names {chosen!r}, which has no address on this machine"
        )
    return interfaces[chosen][0]


def _is_closed(store: str) -> bool:
    """A worker's store listens for as long as it lives. Silence proves nothing."""
    host, _, port = store.rpartition(":")
    try:
        socket.create_connection((host, int(port)), timeout=1).close()
    except OSError as error:
        return isinstance(error, ConnectionRefusedError)
    return False


def _connect(view: View, name: str) -> Any:
    group, key = ProcessGroupGloo(_CONNECTING), xxhash.xxh3_64_hexdigest(repr(view).encode())
    group.configure(f"{view.store}/thinwire/{key}", name, view.names.index(name), len(view.names))
    return group.parent


class _Lighthouse:
    """Without a Manager, whose servers would listen on all interfaces."""

    def __init__(self, url: str, name: str, patience: float) -> None:
        self.name, self._url = f"{name}:{uuid.uuid4().hex[:8]}", url
        try:
            self._client = LighthouseClient(url, timedelta(seconds=patience))
        except (OSError, RuntimeError) as error:
            raise PeerError(
                f"cannot reach the Lighthouse at {url}; is torchft_lighthouse running? ({error})"
            ) from None
        self._host = _own_address(url)
        family = socket.AF_INET6 if ":" in self._host else socket.AF_INET
        listener = socket.create_server((self._host, 0), family=family)
        port = listener.getsockname()[1]
        self._store: Any = TCPStore(
            self._host, port, None, True, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        self._store_address = f"{self._host}:{port}"
        self._members: list[Any] = []  # of the last quorum

    def beat(self) -> None:
        try:
            self._client.heartbeat(self.name, _ANSWER)
        except (RuntimeError, TimeoutError):
            # Once a cut link is back, TCP could take minutes to retry on the old connection.
            self._client = LighthouseClient(self._url, _ANSWER)

    def ask(self, attempt: int) -> tuple[int, View]:
        own = self._host, self._store_address, attempt
        quorum = self._client.quorum(self.name, _ANSWER, *own, world_size=1)
        self._members = quorum.participants
        members = [each for each in self._members if each.world_size]
        hosts = [ipaddress.ip_address(each.address) for each in members]
        if ipaddress.ip_address(self._host).is_loopback and not all(h.is_loopback for h in hosts):
            raise PeerError(
                f"workers on other machines cannot reach this one at {self._host}; name the "
                "Lighthouse by the address that they use, or set GLOO_SOCKET_IFNAME"
            )
        names, attempt = tuple(m.replica_id for m in members), max(m.step for m in members)
        return quorum.quorum_id, View(attempt, names, members[0].store_address)

    def hasten(self, unreachable: Set[str], gone: Set[str]) -> None:
        """Ask in the names of the dead, with no ranks, or it would wait out their heartbeats."""

        def stand_in(member: Any) -> None:
            name = member.replica_id
            is_known = name in gone or not member.world_size
            if is_known or (name in unreachable and _is_closed(member.store_address)):
                self._client.quorum(name, _ANSWER, world_size=0)

        with ThreadPoolExecutor(len(self._members)) as pool:
            [*pool.map(stand_in, self._members)]

    def connect(self, view: View) -> Any:
        return _connect(view, self.name)

    def close(self) -> None:
        del self._store, self._client


class _Managed:
    """Through a user's Manager, which has a store and sends the heartbeats."""

    def __init__(self, manager: Manager) -> None:
        self._manager, self._quorum = manager, private(manager, "_client._quorum")
        self._ranks = range(private(manager, "_group_world_size"))
        self.name = private(manager, "_store").get("replica_id").decode()

    def beat(self) -> None:
        pass

    def hasten(self, unreachable: Set[str], gone: Set[str]) -> None:
        pass

    def ask(self, attempt: int) -> tuple[int, View]:
        def for_rank(rank: int) -> Any:
            unused = {"checkpoint_metadata": "", "shrink_only": False, "commit_failures": 0}
            return self._quorum(rank, attempt, timeout=_ANSWER, init_sync=False, **unused)

        with ThreadPoolExecutor(len(self._ranks)) as pool:  # it answers once all ranks have asked
            quorum, *_ = pool.map(for_rank, self._ranks)
        return quorum.quorum_id, View(quorum.max_step, (*quorum.replica_ids,), quorum.store_address)

    def connect(self, view: View) -> Any:
        return _connect(view, self.name)

    def close(self) -> None:
        """Its heartbeats would keep the others waiting."""
        self._manager.shutdown(wait=False)
