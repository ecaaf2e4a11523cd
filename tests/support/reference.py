"""The manual's reference page, from docstrings. `make reference` writes it."""

import importlib
import inspect

import thinwire as tw

INTEGRATIONS = {
    "accelerate": "register",
    "transformers": "register",
    "lightning": "ThinwireCallback",
    "torchft": "register",
}


def public_objects(owner=tw, prefix="tw"):
    for name in sorted(owner.__all__, key=str.lower):
        value = getattr(owner, name)
        yield f"{prefix}.{name}", value
        if inspect.ismodule(value):
            yield from public_objects(value, f"{prefix}.{name}")


def members(value):
    """The definitions of each public method and property, the nearest first."""
    ours = [c for c in getattr(value, "__mro__", ()) if c.__module__.startswith("thinwire")]
    for name in sorted({key for cls in ours for key in vars(cls) if not key.startswith("_")}):
        found = [vars(cls)[name] for cls in ours if name in vars(cls)]
        if inspect.isroutine(found[0]) or isinstance(found[0], property):
            yield name, found


def _call(name, value):
    if not inspect.isroutine(value) and (not inspect.isclass(value) or name in _NOT_CALLED):
        return name
    parameters = inspect.signature(getattr(value, "__func__", value)).parameters.values()
    bare = [p.replace(annotation=p.empty) for p in parameters if p.name not in ("self", "cls")]
    return f"{name}{inspect.Signature(bare)}"


_NOT_CALLED = [f"tw.{each}" for each in ("Codec", "Group", "Hook", "ModelPacket", "Packet")]
_NOT_CALLED += [f"tw.{each}Error" for each in ("Decode", "Peer", "Thinwire")]
# Their methods are for users. A codec's are for the library.
_WITH_METHODS = "tw.ErrorFeedback", "tw.Group", "tw.Hook", "tw.PacketMean"
# These are public only to the library's other modules.
_NOT_FOR_USERS = {"begin_step", "check_all_resume", "everyones", "follow", "learned", "require_key"}


def page():
    parts = ["# Reference", "The public names. `make reference` writes this page from docstrings."]
    integrations = (
        (f"{module}.{name}", getattr(importlib.import_module(module), name))
        for each, name in INTEGRATIONS.items()
        for module in [f"thinwire.integrations.{each}"]
    )
    for name, value in [*public_objects(), *integrations]:
        parts += [f"## `{name}`", inspect.getdoc(value)]
        if (call := _call(name, value)) != name:
            parts.insert(-1, f"`{call}`")
        for member, found in members(value) if name in _WITH_METHODS else ():
            if member in _NOT_FOR_USERS:
                continue
            text = next(inspect.cleandoc(each.__doc__) for each in found if each.__doc__)
            parts += [f"### `{_call(member, found[0])}`", text]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    print(page(), end="")
