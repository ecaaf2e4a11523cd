"""The mean of matrices through low-rank factors: PowerSGD (arXiv 1905.13727), quantised.

With M a rank's matrix plus its residual, and R the right factor of the step before:

1. The ranks average L = M Rᵀ, and make its columns orthonormal. Tensors that are not worth
   factoring travel along.
2. They average R = Lᵀ M. The result is L R, and each rank keeps M - L Lᵀ M.

Both are ordinary compressed means, which are unbiased, so their error needs no feedback.
"""

import math
from collections.abc import Iterator, Sequence

from ml_dtypes import finfo

from thinwire._kernels.device import Device
from thinwire._kernels.devices import device_of
from thinwire._kernels.dtypes import BOOL, FLOAT32, FLOAT64, HALVES, Buffer, DType, working
from thinwire._kernels.layout import TILE, Layout, row_length, segment_table
from thinwire._kernels.matrices import Matrices
from thinwire.arrays.interop import dtype_of
from thinwire.codecs.factors import Factors, small_noise
from thinwire.codecs.policy import TINY, Policy
from thinwire.codecs.recipe import Recipe, Step, feedback_blend
from thinwire.collectives.exchange import Round
from thinwire.collectives.mean import MeanPlan
from thinwire.collectives.shards import Placed
from thinwire.collectives.transport import Transport, Wait


def plan_mean(
    transport: Transport,
    machines: Sequence[int],
    policy: Policy,
    dtype: DType,
    placed: Sequence[Placed],
    model: Sequence[int],
) -> "MeanPlan | LowRankPlan":
    """The plan that suits the policy's codec. The arguments are those of `MeanPlan`."""
    codec = policy.recipe.codec
    if isinstance(codec, Factors):
        policy = Policy(Recipe(codec.quantiser), TINY)
        if transport.size > 1 and any(_pays(codec, each) for each in placed):
            return LowRankPlan(transport, machines, policy, codec, dtype, placed, len(model))
        model = _evenly(len(model))
        if transport.size > 1 and dtype in HALVES:
            return _WidePlan(transport, machines, policy, FLOAT32, placed, model)
    return MeanPlan(transport, machines, policy, dtype, placed, model)


def _pays(codec: Factors, tensor: Placed) -> bool:
    return codec.pays(math.prod(tensor.shape), row_length(tensor.shape))


def _evenly(tensors: int) -> list[int]:
    """Stands in for the model's sizes where shards are dealt out: what travels is far smaller."""
    return [TILE] * tensors


def _within_range(values: Buffer, dtype: DType) -> Buffer:
    """Noise must not carry a finite value past the largest of a 16-bit `dtype`."""
    if dtype not in HALVES:
        return values
    device, largest = device_of(values), float(finfo(dtype).max)
    return device.where(device.isfinite(values), values.clip(-largest, largest), values)


class _WidePlan(MeanPlan):
    """Averages in float32, as beside factors, so that results do not depend on the buffers."""

    def run(self, this: Round) -> Iterator[Wait]:
        wide = device_of(this.values).cast(this.values, FLOAT32)
        yield from super().run(this._replace(values=wide, out=wide))
        this.out[:] = _within_range(wide, dtype_of(this.out))


class LowRankPlan:
    """As `MeanPlan`."""

    def __init__(
        self,
        transport: Transport,
        machines: Sequence[int],
        policy: Policy,
        codec: Factors,
        dtype: DType,
        placed: Sequence[Placed],
        tensors: int,
    ) -> None:
        rank, self._work = codec.rank, working(dtype)
        factored = [each for each in placed if _pays(codec, each)]
        segments = segment_table(
            (start, math.prod(shape), tensor, 0, math.prod(shape), row_length(shape))
            for tensor, start, shape in factored
        )
        self._matrices = matrices = Matrices(Layout(segments, dtype), rank)
        self._noise: dict[Device, Buffer] = {}
        lefts, rights = [], []
        for (tensor, *_), matrix in zip(factored, matrices.table, strict=True):
            lefts.append(Placed(tensor, int(matrix["left"]), (int(matrix["rows"]), rank)))
            rights.append(Placed(tensor, int(matrix["right"]), (rank, int(matrix["columns"]))))
        segments["count"] = matrices.table["columns"] * rank
        self._right_layout = Layout(segments, dtype)

        # Where each of the other tensors lies, and where it travels behind the left factors.
        self._others: list[tuple[slice, slice]] = []
        end = matrices.left_count
        for tensor, start, shape in (each for each in placed if not _pays(codec, each)):
            count = math.prod(shape)
            lefts.append(Placed(tensor, end, shape))
            self._others.append((slice(start, start + count), slice(end, end + count)))
            end += count

        self._first, self._second = plans = [
            MeanPlan(transport, machines, policy, self._work, each, _evenly(tensors))
            for each in (lefts, rights)
        ]
        self.rounds = sum(plan.rounds for plan in plans)

    @property
    def bytes_sent(self) -> int:
        """As in `MeanPlan`."""
        return self._first.bytes_sent + self._second.bytes_sent

    def run(self, this: Round) -> Iterator[Wait]:
        """As `MeanPlan.run`."""
        device, matrices, state = device_of(this.values), self._matrices, this.step.state
        # DDP drops the mean of a parameter that no rank used, so an idle one keeps its residual.
        idle = device.idle_segments(this.values, matrices.layout)
        blend = feedback_blend("residual", matrices.layout, device, this.step, idle)
        warm = state.store("right factor", self._right_layout, device)
        warm.blend(device.zeros(len(idle), FLOAT64) + 1, held=device.zeros(len(idle), BOOL))
        if device not in self._noise:
            self._noise[device] = device.table(small_noise(matrices))
        # The noise restarts vectors that are zero, as all are at first.
        right = device.orthonormalise(warm.values, matrices, "right") + self._noise[device]
        left = device.empty(matrices.left_count, self._work)
        device.project_rows(this.values, blend, matrices, right, left)
        sent = device.concatenate([left, *(this.values[home] for home, _ in self._others)])
        yield from self._first.run(this._replace(values=sent, out=sent, step=Step(state)))

        left = device.orthonormalise(sent, matrices, "left")
        device.project_columns(blend.result, matrices, left, right)
        seed = (this.seed + 2**63) % 2**64
        waits = self._second.run(Round(right, warm.next_values, seed, Step(state), this.ring))
        wait = next(waits)
        state.note(device.expand(left, right, matrices, blend.result, subtract=True))
        for home, away in self._others:
            this.out[home] = _within_range(sent[away], matrices.layout.dtype)
        yield wait
        yield from waits
        state.note(device.expand(left, warm.next_values, matrices, this.out, subtract=False))
