"""Run the named benchmarks, or all, each in a fresh process: `python -m benchmarks [NAME...]`."""

import subprocess
import sys
from pathlib import Path

sources = sorted(Path(__file__).parent.glob("[!_]*.py"))
known = [source.stem for source in sources if "\ndef main(" in source.read_text()] + [
    "elastic",
    "sites",
    "trickle",
]
if unknown := set(sys.argv[1:]) - set(known):
    sys.exit(f"no benchmark named {', '.join(unknown)}; there are {', '.join(known)}")
failed = []
for name in sys.argv[1:] or known:
    print(f"\n## {name}", flush=True)
    if subprocess.run([sys.executable, "-m", f"benchmarks.{name}"], check=False).returncode:
        failed.append(name)
sys.exit(f"failed: {', '.join(failed)}" if failed else 0)
