"""PPO that clips the policy gradient and the value gradient separately. It does not depend on the pendulum model."""

from sb3_pendulum.ppo.policies import MlpPolicy, MultiInputPolicy, ScaledNoisePolicy
from sb3_pendulum.ppo.ppo import SeparateClipPPO
from sb3_pendulum.ppo.soap import Soap

__all__ = ["MlpPolicy", "MultiInputPolicy", "ScaledNoisePolicy", "SeparateClipPPO", "Soap"]
