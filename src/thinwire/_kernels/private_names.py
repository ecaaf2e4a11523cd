"""Checking for the private names of other packages, which any release may drop."""

import operator
from types import ModuleType


def require(package: ModuleType, owner: object, *names: str) -> None:
    """Raise an `ImportError` unless `owner`, a part of `package`, has these dotted names."""
    for name in names:
        try:
            operator.attrgetter(name)(owner)
        except AttributeError as error:
            raise ImportError(
                f"thinwire needs the private name {name}, which {package.__name__} "
                f"{package.__version__} lacks; install another release of either"
            ) from error
