"""Private names of other packages, which any of their releases may remove."""

import contextlib
import operator
import sys
from types import ModuleType
from typing import Any


def private(owner: Any, *spellings: str) -> Any:
    """An attribute of an object, class or module, under the first dotted name that exists."""
    for name in spellings:
        with contextlib.suppress(AttributeError):
            return operator.attrgetter(name)(owner)
    kind = owner if isinstance(owner, type | ModuleType) else type(owner)
    # A user's subclass has no version, so look at its bases too.
    modules = [base.__module__ for base in kind.__mro__] if isinstance(kind, type) else []
    packages = dict.fromkeys(name.partition(".")[0] for name in modules or [kind.__name__])
    versions = {name: getattr(sys.modules.get(name), "__version__", None) for name in packages}
    releases = " with ".join(f"{name} {version}" for name, version in versions.items() if version)
    raise RuntimeError(
        f"thinwire relies on {kind.__name__}.{' or '.join(spellings)}, which is missing in "
        f"{releases or 'this release'}; install a release that thinwire supports"
    )


def require_private(owner: Any, *names: str) -> None:
    """Fail now, and not in the middle of training, unless `owner` has all these attributes."""
    for name in names:
        private(owner, name)
