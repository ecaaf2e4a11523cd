import os
import shutil


def _has_gpu():
    if not shutil.which("nvidia-smi"):
        return False
    import torch

    return torch.cuda.is_available()


# Triton reads this when it is first imported, which torch may do in any test.
if not _has_gpu():
    os.environ["TRITON_INTERPRET"] = "1"
