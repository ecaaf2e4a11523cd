"""A worker of a small regression, which reports digests of what all should have in common."""

import logging
import os
import time
from dataclasses import dataclass, field

import torch
import xxhash
from torch import nn

from benchmarks.elastic.farm import orders
from thinwire.integrations.torchft import register


@dataclass
class SmallJob:
    codec: str | None = "trickle"
    steps: int = 10**6  # an order may set them
    width: int = 64
    sleep: float = 0.02  # in place of computing
    reports_digests: bool = True
    place: str = "cpu"
    options: dict = field(default_factory=dict)  # for `register`

    def model(self):
        width = self.width
        hidden = nn.Linear(32, width), nn.BatchNorm1d(width), nn.Tanh(), nn.Linear(width, width)
        return nn.Sequential(*hidden, nn.Tanh(), nn.Linear(width, 4))

    def distribute(self, model):
        return model

    def register(self, model, url, **options):
        return register(model, self.codec, lighthouse=url, **options, **self.options)

    def loss(self, model):
        inputs = torch.randn(16, 32, device=self.place)
        return (model(inputs) - inputs[:, :4].tanh() - inputs[:, 4:8]).square().mean()

    def run(self, url, name=None, checkpoint=None):
        """Each run starts from weights of its own. The orders are "end" and "save"."""
        torch.manual_seed(os.getpid())
        module, lines = self.model().to(self.place), _log_lines()
        model, steps = self.distribute(module), self.steps
        optimizer = torch.optim.AdamW(module.parameters(), 3e-3)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9995)
        hook = self.register(model, url, optimizer=optimizer, extras={"lr": schedule}, name=name)
        parts = {"model": module, "optimizer": optimizer, "schedule": schedule, "hook": hook}
        for key, state in (torch.load(checkpoint) if checkpoint else {}).items():
            parts[key].load_state_dict(state)
        hook.join()
        while hook.steps < steps:
            optimizer.zero_grad()
            (loss := self.loss(model)).backward()
            optimizer.step()
            schedule.step()
            time.sleep(self.sleep)
            stats = {key: each for key, each in hook.stats().items() if key in _REPORTED}
            news = {"loss": loss.item(), "schedule": schedule.last_epoch, "log": [*lines]}
            lines.clear()
            yield stats | news | (self._common(hook, module) if self.reports_digests else {})
            for order, value in orders():
                steps = value if order == "end" else steps
                if order == "save":
                    torch.save({key: each.state_dict() for key, each in parts.items()}, value)
                    yield {"saved": hook.steps}
        hook.sync()
        final = module.state_dict().values() if self.codec == "trickle" else module.parameters()
        yield {"final": digest(final), "steps": hook.steps}
        hook.close()

    def _common(self, hook, module):
        [state], weights = hook.state_dict()["choices"], digest(module.parameters())
        if "mark" not in state:
            return {"weights": weights}
        point = digest(state["worker"]["point"]) if "worker" in state else weights
        return {"mark": (*state["mark"],), "point": point, "weights": weights}


_REPORTED = "steps", "workers", "name", "bytes_fetched", "bytes_sent", "bytes_plain"


def digest(tensors):
    return xxhash.xxh3_64_hexdigest(b"".join(x.numpy(force=True).tobytes() for x in tensors))


def _log_lines():
    lines, handler = [], logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    logging.getLogger("thinwire").addHandler(handler)
    logging.getLogger("thinwire").setLevel(logging.INFO)
    return lines


def check_agreement(workers):
    """Return how many marks several workers reached. They must have held the same bits there."""
    seen = {}
    for worker in workers:
        for event in worker.events:
            if "mark" in event:
                seen.setdefault(event["mark"], {})[worker] = event["point"]
                assert len({*seen[event["mark"]].values()}) == 1, f"workers differ at {event}"
            assert event.get("schedule") in (None, event.get("steps")), event
    return sum(len(each) > 1 for each in seen.values())


def have_met(workers):
    """Whether all contribute to one job, and know of no others."""
    names = sorted(each.latest("name", "") for each in workers)
    marks = [{event.get("mark") for event in each.events[-10:]} for each in workers]
    are_known = all(sorted(each.latest("workers", ())) == names for each in workers)
    return are_known and len(set.intersection(*marks) - {None}) > 0


def end(farm, workers, more_steps=40):
    """Let all finish, and check that they end with the same weights."""
    last = max(each.steps for each in workers) + more_steps
    for each in workers:
        each.tell(("end", last))
    farm.until(lambda: all(each.latest("final") for each in workers))
    assert len({each.latest("final") for each in workers}) == 1
    return check_agreement(farm.workers)
