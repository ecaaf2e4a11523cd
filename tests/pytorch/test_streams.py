"""The order between streams, with stand-ins for CUDA's."""

from unittest import mock

import pytest
import torch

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
