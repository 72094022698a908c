"""The exceptions that cera-wgpu raises."""

from collections.abc import Iterable
from difflib import get_close_matches


class Error(Exception):
    """Base of every error that cera-wgpu raises."""


class ShapeError(Error, ValueError):
    """Shapes or sizes do not fit the operation."""


class FormatError(Error, ValueError):
    """A dtype, a name, a value or a file is not what it has to be."""


class LimitError(Error):
    """The work is valid but exceeds a limit of the device or of the library."""


class DeviceError(Error):
    """No usable device, a lost one, or a request that the device cannot serve."""


class CompileError(DeviceError):
    """A shader compiler refused a kernel."""


class MixedDevicesError(DeviceError):
    """One call was given Tensors of several devices."""

    def __init__(self, message: str, devices: tuple[object, ...] = ()) -> None:
        super().__init__(message)
        self.devices = devices

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return type(self), (str(self),)


class RowIndexError(ShapeError, IndexError):
    """An index names no row."""


class MissingTensorError(FormatError, KeyError):
    """A file has no tensor of this name."""

    __str__ = Exception.__str__  # KeyError would quote the message


class LeftOutError(Error, AttributeError):
    """A name of the array API standard that this library does not have."""


def did_you_mean(typed: object, names: Iterable[str]) -> str:
    """Returns " (did you mean NAME?)" for an error's message, or "" if no name is near the typed one."""
    # Without the dashes that flags start with, which would make any two of them look alike.
    spelled = {name.lower().lstrip("-"): name for name in names}
    near = get_close_matches(str(typed)[:200].lower().lstrip("-"), spelled, n=1)
    return f" (did you mean {spelled[near[0]]}?)" if near else ""
