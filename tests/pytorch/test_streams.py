"""The order between streams, with stand-ins for CUDA's."""

import contextlib
from unittest import mock

import pytest
import torch
from support import ddp
from support.ranks import run_ranks
from torch.nn.parallel import DistributedDataParallel

import thinwire as tw
from thinwire.pytorch.streams import OneStream


def test_work_from_another_stream_moves_to_the_first_and_waits_both_ways():
    cuda, streams, device = mock.MagicMock(), OneStream(), torch.device("cuda", 0)
    current = mock.Mock(side_effect=[cuda.first, cuda.first, cuda.second])
    with mock.patch.multiple(torch.cuda, current_stream=current, stream=cuda.stream):
        for _ in range(2):
            with streams.on(device):
                pass
        assert cuda.method_calls == []
        cuda.work.side_effect = KeyError
        with pytest.raises(KeyError), streams.on(device):
            cuda.work()
    assert cuda.method_calls == [
        mock.call.first.wait_stream(cuda.second),
        mock.call.stream(cuda.first),
        mock.call.work(),
        mock.call.second.wait_stream(cuda.first),
    ]


def test_work_beside_the_current_stream_holds_it_up_only_at_the_join():
    cuda, streams, device = mock.MagicMock(), OneStream(), torch.device("cuda", 0)
    patches = {"current_stream": lambda _: cuda.backward, "Stream": lambda *_, **__: cuda.own}
    with mock.patch.multiple(torch.cuda, stream=cuda.stream, **patches):
        for _ in range(2):
            with streams.beside(device):
                cuda.work()
        one = [
            mock.call.own.wait_stream(cuda.backward),
            mock.call.stream(cuda.own),
            mock.call.work(),
        ]
        assert cuda.method_calls == 2 * one
        streams.join()
    assert cuda.method_calls[-1] == mock.call.backward.wait_stream(cuda.own)


def test_state_is_touched_only_on_the_hooks_stream():
    def run(rank):
        model = DistributedDataParallel(ddp.mlp())
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        scaler = torch.amp.GradScaler("cpu")
        hook = tw.register(model, ddp.STATEFUL, scaler=scaler, optimizer=optimizer)
        entered, touches = [], []

        @contextlib.contextmanager
        def on(device):
            entered.append(device)
            yield
            entered.pop()

        def watched(method):
            return lambda *arguments: (touches.append(bool(entered)), method(*arguments))[1]

        hook._streams._homes[torch.device("cpu")], hook._streams.join = None, lambda: None
        hook._streams.on, state = on, hook._engine.state
        state.note, state.finish_step = watched(state.note), watched(state.finish_step)
        for between_steps in hook.state_dict, lambda: hook.follow(scaler, optimizer):
            scaler.scale(ddp.loss_of(model(ddp.batch(0)))).backward()
            touches.clear()
            scaler.step(optimizer)
            scaler.update()
            between_steps()
            assert touches == [True, True]

    run_ranks(run, 1)
