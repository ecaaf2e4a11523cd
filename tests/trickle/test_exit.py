import subprocess
import sys

from support.ranks import PATIENCE

_SCRIPT = """
import sys, time, torch, torch.distributed as dist, thinwire as tw

rank = int(sys.argv[1])
dist.init_process_group("gloo", f"file://{sys.argv[2]}", rank=rank, world_size=2)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(300, 300))
tw.register(model, tw.Trickle(bits=1, every=1))
for step in range(4):
    time.sleep(0.5 * (rank == 0 and step == 3))
    model(torch.ones(300)).sum().backward()
dist.destroy_process_group()
"""


def test_a_script_that_forgets_sync_ends_cleanly_on_the_quick_and_the_slow_rank(tmp_path):
    commands = ([sys.executable, "-c", _SCRIPT, rank, tmp_path / "store"] for rank in "01")
    ranks = [subprocess.Popen(command) for command in commands]
    try:
        assert [each.wait(PATIENCE) for each in ranks] == [0, 0]
    finally:
        for each in ranks:
            each.kill()
