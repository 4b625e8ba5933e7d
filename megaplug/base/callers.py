"""Finds a running function of another library, where that tells a model nothing of its purpose."""

import traceback
from types import FrameType


def frames_of(function: str) -> list[FrameType]:
    """Those of the functions with this name that the present call is inside."""
    return [frame for frame, _ in traceback.walk_stack(None) if frame.f_code.co_name == function]
