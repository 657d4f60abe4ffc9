"""Swing up a chain of pendulum links with Stable-Baselines3. Importing this package registers the envs."""

import lazy_loader

from sb3_pendulum.envs.registration import BASE_ENV_IDS, register_env

__version__ = "0.3.0"

ENV_ID = BASE_ENV_IDS["cart"]["swingup"]
#: The env id of each task, on a cart.
ENV_IDS = BASE_ENV_IDS["cart"]

for _env_ids in BASE_ENV_IDS.values():
    for _env_id in _env_ids.values():
        register_env(_env_id)

# The names in __init__.pyi are imported on first access, so a program that only uses the envs does not load torch.
__getattr__, _, __all__ = lazy_loader.attach_stub(__name__, __file__)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
