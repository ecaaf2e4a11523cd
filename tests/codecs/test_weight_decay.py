"""The weight-decay rule for a whole bucket, against its equations."""

import numpy as np
import pytest
from support.codecs import normal

from thinwire._kernels.dtypes import BFLOAT16, FLOAT32
from thinwire.codecs.plan import Placed, Plan, Run
from thinwire.codecs.recipe import UNCOMPRESSED, Request
from thinwire.codecs.state import State, Step
from thinwire.codecs.weight_decay import DecayMomentum

SPANS = {2: slice(3, 303), 0: slice(310, 315), 1: slice(315, 900)}


@pytest.mark.parametrize(("dtype", "tolerance"), [(FLOAT32, 1e-6), (BFLOAT16, 2**-8)], ids=str)
def test_each_tensor_follows_its_own_changing_settings(dtype, tolerance):
    state, kept, momentum = State(), np.zeros(905), np.array([0.9, 0.5, 0.8])
    placed = [Placed(t, span.start, (span.stop - span.start,)) for t, span in SPANS.items()]
    request = Request(UNCOMPRESSED, dtype, placed, [], 1)
    [[add]] = DecayMomentum().plan(request, lambda _: Plan([[]])).stages
    for number, decay in enumerate([[0.1, 0.2, 0.3], [0.4, 0, 0.3], [0, 0, 0], [0.1, 0.2, 0.05]]):
        gradients, weights = normal((2, 905), dtype, seed=number)
        expected, scale = gradients.astype("f8"), 2.0 + number
        for tensor, span in SPANS.items():
            if decay[tensor]:
                kept[span] *= momentum[tensor]
                kept[span] += decay[tensor] * weights[span].astype("f8")
                expected[span] += scale * momentum[tensor] * kept[span]
            else:
                weights[span] = np.inf  # which must not reach the gradient
        of_tensor = {tensor: weights[span] for tensor, span in SPANS.items()}
        step = Step(state, momentum, 1.0, scale, np.array(decay), of_tensor.get)
        add(Run(gradients, gradients, 0, step))
        state.finish_step()
        np.testing.assert_allclose(gradients.astype("f8"), expected, rtol=tolerance, atol=1e-6)
