"""The public names. `lazy_loader` reads these imports at run time, so they must be relative."""

from .classics import HillClimbing as HillClimbing
from .classics import MonteCarlo as MonteCarlo
from .classics import QLearning as QLearning
from .classics import RandomSearch as RandomSearch
from .classics import Sarsa as Sarsa
from .envs.sb3_adapter import as_vec_env as as_vec_env
from .evaluation.episode_plot import plot_episode as plot_episode
from .evaluation.moves import evaluate_equilibria as evaluate_equilibria
from .evaluation.score import evaluate_swingup as evaluate_swingup
from .evaluation.video_recording import record_video as record_video
from .model.domain_randomization import Spread as Spread
from .model.rig import Rig as Rig
from .planning.swingup import plan_swingup as plan_swingup
from .ppo import SeparateClipPPO as SeparateClipPPO
from .recipes.fast import FastRecipe as FastRecipe
from .recipes.training import train_equilibria as train_equilibria
from .recipes.training import train_swingup as train_swingup
from .render.recorders import subsample_frames as subsample_frames
from .runs.comparison import compare_runs as compare_runs
from .runs.controller import Controller as Controller
from .runs.run_callback import RunCallback as RunCallback
from .runs.run_directory import load_pretrained as load_pretrained
from .sysid.identify import identify as identify
from .tasks.custom_reward import RewardState as RewardState

__version__: str
ENV_ID: str
ENV_IDS: dict[str, str]
