"""Blood cell classification beside a microscope. `agent.load` is the way in from Python."""

from typing import TYPE_CHECKING, Any

from agent.errors import UnreadableImage, UserError

if TYPE_CHECKING:
    from agent.inference.api import CellResult, ImageResult, LoadedModel, load

__all__ = ["CellResult", "ImageResult", "LoadedModel", "UnreadableImage", "UserError", "load"]


def __getattr__(name: str) -> Any:
    """Every command imports this package, and few need the runtime's libraries."""
    if name == "__version__":
        from importlib.metadata import version

        return version("wbc-agent")
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from agent.inference import api

    return getattr(api, name)
