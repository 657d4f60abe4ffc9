"""The view that draws each kind of base."""

from functools import lru_cache

from sb3_pendulum.model.rig import Rig
from sb3_pendulum.render.arm_view import ArmView
from sb3_pendulum.render.side_view import FRAME_SIZE, SideView

_VIEW_TYPES = {"cart": SideView, "rotary": ArmView}


def create_view(rig: Rig, size: tuple[int, int] = FRAME_SIZE) -> SideView:
    return _VIEW_TYPES[rig.base](rig, size)


@lru_cache(maxsize=8)
def get_cached_view(rig: Rig) -> SideView:
    return create_view(rig)
