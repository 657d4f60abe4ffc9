"""The vector env and the reference recipe against the baseline, on three links. Run it on one idle core."""

import importlib.util

import gymnasium as gym
import numpy as np
from baseline import create_baseline_envs, create_stock_ppo, measure_throughput
from common import get_peak_megabytes, measure_call_seconds, print_table, time_call

from sb3_pendulum import SeparateClipPPO, as_vec_env, evaluate_swingup, load_pretrained


def measure_env_rate(env):
    env.reset()
    actions = np.random.default_rng(0).uniform(-1, 1, (200, env.num_envs, 1)).astype(np.float32)
    return actions.size / measure_call_seconds(lambda: [env.step(action) for action in actions])


def create_reference_model(physics_steps):
    # With no KL stop on either side, both take 160 gradient steps per update.
    env = gym.make("CartPoleSwingup-v0", links=3, physics_steps=physics_steps)
    return SeparateClipPPO("MlpPolicy", env, recipe="reference", target_kl=None, seed=0)


def format_row(label, our_rate, baseline_rate, target=""):
    return [label, f"{our_rate:,.0f}", f"{baseline_rate:,.0f}", f"{our_rate / baseline_rate:.2f}×", target]


if __name__ == "__main__":
    model = create_reference_model(1)
    measure_throughput(model, 10)
    memory = [get_peak_megabytes()]
    measure_throughput(model, 30)
    memory.append(get_peak_megabytes())
    # A policy that never terminates runs all 1500 steps, which takes longest.
    score_seconds = time_call(lambda: evaluate_swingup(load_pretrained(3)))[1]

    rows = []
    for our_steps, baseline_steps, target in [(1, 5, "7×"), (5, 5, ""), (1, 1, "")]:
        env = as_vec_env(gym.make_vec("CartPoleSwingup-v0", num_envs=256, links=3, physics_steps=our_steps))
        label = f"256 envs, `physics_steps` {our_steps} against {baseline_steps}"
        rows.append(
            format_row(
                label, measure_env_rate(env), measure_env_rate(create_baseline_envs(256, 3, baseline_steps)), target
            )
        )
    learners = {
        "ours": create_reference_model(1),
        "fine": create_reference_model(5),
        "stock": create_stock_ppo(create_baseline_envs(32)),
    }
    if importlib.util.find_spec("sbx"):
        import sbx

        learners["SBX"] = create_stock_ppo(create_baseline_envs(32), sbx.PPO)
    # The learners alternate, so that drift in the machine's speed affects all equally.
    rounds = [{name: measure_throughput(each) for name, each in learners.items()} for _ in range(7)]
    rates = {name: np.median([each[name] for each in rounds]) for name in learners}
    rows.append(format_row("training, against stock PPO", rates["ours"], rates["stock"], "2.5×"))
    rows.append(format_row("the same, both at `physics_steps` 5", rates["fine"], rates["stock"]))
    if "SBX" in rates:
        rows.append(format_row("training, against SBX's PPO", rates["ours"], rates["SBX"], "2.5×"))
        print("against SBX, by rounds:", ", ".join(f"{each['ours'] / each['SBX']:.2f}" for each in rounds))
    print_table(["steps per second", "ours", "baseline", "ratio", "at least"], rows)
    print(f"peak memory after 11 and 42 updates: {memory} MB (at most 600)")
    print(f"a score every 100 updates: {score_seconds / (100 * 8192 / rates['ours']):.1%} of the time (at most 5%)")
