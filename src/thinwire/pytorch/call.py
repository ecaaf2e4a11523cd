"""Hooks on a module that do not get in the way of copying, pickling or compiling it."""

import weakref
from collections.abc import Callable
from typing import Any

import torch


class Call:
    """Calls a method while its object lives. A copy of it does nothing."""

    def __init__(self, method: Callable[..., None] | None = None, keeps: bool = False) -> None:
        """With `keeps`, the object lives as long as this does."""
        self._method, self._kept = method and weakref.WeakMethod(method), keeps and method

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, *arguments: object) -> None:
        if method := self._method and self._method():
            method(*self._passed(arguments))

    def _passed(self, arguments: tuple[object, ...]) -> tuple[object, ...]:
        return ()


class CallWithOutput(Call):
    def _passed(self, arguments: tuple[object, ...]) -> tuple[object, ...]:
        return arguments[-1:]
