"""The mean of matrices through low-rank factors: PowerSGD (arXiv 1905.13727), quantised.

With M a rank's matrix plus its residual, and R the right factor of the step before:

1. The ranks average L = M Rᵀ, and make its columns orthonormal. Tensors that are not worth
   factoring travel along.
2. They average R = Lᵀ M. The result is L R, and each rank keeps M - L Lᵀ M.

Both are ordinary compressed means, which are unbiased, so their error needs no feedback.
"""

import math
from dataclasses import dataclass

from ml_dtypes import finfo

from thinwire._kernels.devices import device_of
from thinwire._kernels.dtypes import BOOL, FLOAT64, HALVES, Buffer, working
from thinwire._kernels.layout import TILE, Layout, row_length, segment_table
from thinwire._kernels.matrices import Matrices
from thinwire.codecs.factors import Factors, find_left, find_right, small_noise
from thinwire.codecs.plan import Placed, Plan, Run
from thinwire.codecs.recipe import Planner, Policy, Recipe, Request
from thinwire.codecs.state import RESIDUAL
from thinwire.codecs.transforms import Feedback

_WARM_START = "right factor"


@dataclass(frozen=True)
class FactorFeedback(Feedback):
    """Feedback of what the factors miss. Between ranks, it averages factors and not matrices."""

    codec: Factors

    def plan(self, request: Request, plan_rest: Planner) -> Plan:
        return _FactorMean(self.codec, request).plan(plan_rest)


@dataclass(slots=True)
class _Iteration:
    """What a run was asked for, and what it has found so far."""

    out: Buffer
    seed: int
    sent: Buffer  # the left factors and the other tensors, and then their mean
    matrix: Buffer = None
    left: Buffer = None
    right: Buffer = None
    mean_right: Buffer = None


class _FactorMean:
    def __init__(self, codec: Factors, request: Request) -> None:
        self._codec, self._request, rank = codec, request, codec.rank
        pays = [codec.pays(math.prod(shape), row_length(shape)) for *_, shape in request.placed]
        segments = segment_table(
            (start, math.prod(shape), tensor, 0, math.prod(shape), row_length(shape))
            for (tensor, start, shape), is_factored in zip(request.placed, pays, strict=True)
            if is_factored
        )
        self._matrices = matrices = Matrices(Layout(segments, request.dtype), rank)
        self._lefts, self._rights = [], []
        places = matrices.table[["left", "rows", "right", "columns"]].tolist()
        for (tensor, *_), (left, rows, right, columns) in zip(
            matrices.layout.pieces, places, strict=True
        ):
            self._lefts.append(Placed(tensor, left, (rows, rank)))
            self._rights.append(Placed(tensor, right, (rank, columns)))
        segments["count"] = matrices.table["columns"] * rank
        self._right_layout = Layout(segments, request.dtype)

        # Where each of the other tensors lies, and where it travels behind the left factors.
        self._others: list[tuple[slice, slice]] = []
        end = matrices.left_count
        for (tensor, start, shape), is_factored in zip(request.placed, pays, strict=True):
            if not is_factored:
                count = math.prod(shape)
                self._lefts.append(Placed(tensor, end, shape))
                self._others.append((slice(start, start + count), slice(end, end + count)))
                end += count

    def plan(self, plan_rest: Planner) -> Plan:
        codec, request = self._codec, self._request
        policy, work = Policy(Recipe(codec.quantiser), codec.plain_below), working(request.dtype)
        # Owners are dealt equal parts of each tensor, as what travels is far below its size.
        sizes = [TILE] * len(request.sizes)
        first = plan_rest(Request(policy, work, self._lefts, sizes, request.ranks))
        if not self._rights:
            return Plan([[self._gather_others]]).then(first).then(self._place_others)
        second = plan_rest(Request(policy, work, self._rights, sizes, request.ranks))
        second.stages[0].append(self._keep_residual)  # while the messages travel
        slots = {(RESIDUAL, piece): 1 / request.ranks for piece in self._matrices.layout.pieces}
        slots |= {(_WARM_START, piece): 0.0 for piece in self._right_layout.pieces}
        start, end = Plan([[self._find_left]], slots), Plan([[self._expand, self._place_others]])
        return start.then(first).then(self._find_right).then(second).then(end)

    def _gather_others(self, run: Run, *before: Buffer) -> None:
        device, work = device_of(run.values), working(self._request.dtype)
        parts = [*before, *(run.values[home] for home, _ in self._others)]
        sent = device.cast(device.concatenate(parts), work)
        run.held[self] = _Iteration(run.out, run.seed, sent)
        run.values = run.out = sent

    def _place_others(self, run: Run) -> None:
        held, dtype = run.held.pop(self), self._request.dtype
        means, run.out, run.seed = held.sent, held.out, held.seed
        if dtype in HALVES:  # noise must not carry a finite value past the largest
            device, largest = device_of(means), float(finfo(dtype).max)
            means = device.where(device.isfinite(means), means.clip(-largest, largest), means)
        for home, away in self._others:
            run.out[home] = means[away]

    def _find_left(self, run: Run) -> None:
        device, matrices, state = device_of(run.values), self._matrices, run.step.state
        idle = device.idle_segments(run.values, matrices.layout)
        blend = Feedback.blend(state.store(RESIDUAL, matrices.layout, device), run.step, idle)
        warm = state.store(_WARM_START, self._right_layout, device)
        warm.blend(device.zeros(len(idle), FLOAT64) + 1, held=device.zeros(len(idle), BOOL))
        right = device.orthonormalise(warm.values, matrices, "right")
        right += small_noise(
            matrices, device
        )  # restarts vectors that are zero, as all are at first
        self._gather_others(run, find_left(run.values, blend, matrices, right))
        held = run.held[self]
        held.matrix, held.right, held.mean_right = blend.result, right, warm.next_values

    def _find_right(self, run: Run) -> None:
        held = run.held[self]
        held.left = find_right(held.matrix, self._matrices, held.sent, held.right)
        run.values, run.out, run.seed = held.right, held.mean_right, (run.seed + 2**63) % 2**64

    def _keep_residual(self, run: Run) -> None:
        held, expand = run.held[self], device_of(run.out).expand
        run.step.state.note(expand(held.left, held.right, self._matrices, held.matrix, True))

    def _expand(self, run: Run) -> None:
        held, expand = run.held[self], device_of(run.out).expand
        run.step.state.note(expand(held.left, held.mean_right, self._matrices, held.out, False))
