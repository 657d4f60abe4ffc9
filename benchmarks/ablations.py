"""The fast recipe on three and on five links, with one part removed at a time."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from common import format_column, group_rows, parse_options, print_table, run_missing_cases

from sb3_pendulum import FastRecipe, Rig, evaluate_swingup
from sb3_pendulum.recipes.progress import Progress


class AdamOptimizer(FastRecipe):
    def make_model(self, seed):
        model = super().make_model(seed)
        model.policy.optimizer = torch.optim.Adam(model.policy.parameters(), eps=1e-5, fused=True)
        return model


class JointClip(FastRecipe):
    def make_model(self, seed):
        model = super().make_model(seed)
        model.separate_clip = False
        return model


class LearnedNoise(FastRecipe):
    def set_noise(self, model, share):
        if model.num_timesteps == 0:
            model.policy.log_std.data.fill_(math.log(self.noise))
            model.ent_coef = 0.03


@dataclass(frozen=True)
class MaskedFeatures(FastRecipe):
    """Zeroes the slice `masked` of the networks' features. The noise still depends on the capturability."""

    masked: tuple[int, int] = (0, 0)

    def make_model(self, seed):
        model = super().make_model(seed)
        mask = np.ones((model.policy.features_dim, 1), np.float32)
        mask[slice(*self.masked)] = 0
        extractor = model.policy.features_extractor
        extractor._compute_features = lambda *inputs: type(extractor)._compute_features(extractor, *inputs) * mask
        return model


THREE_LINK_VARIANTS = {
    "nothing": (FastRecipe, {}),
    "SOAP (Adam instead)": (AdamOptimizer, {}),
    "the shaped reward": (FastRecipe, {"task_share": 1.0}),
    "long decisions (10 ms instead)": (FastRecipe, {"period": 0.01, "schedule": 1_000_000, "steps": 2_000_000}),
    "the noise schedule (learned instead)": (LearnedNoise, {}),
    "less noise at the top": (FastRecipe, {"quiet": 0.0}),
    "upright starts": (FastRecipe, {"upright_starts": 0.0}),
    "finishing": (FastRecipe, {"finish": 0.0}),
    "the critic's higher rate": (FastRecipe, {"critic_pace": 1.0}),
    "the critic's half minibatches": (FastRecipe, {"critic_share": 1.0}),
    "the features ω cos θ": (FastRecipe, {"sideways": False}),
    "the bend features": (MaskedFeatures, {"masked": (14, 20)}),
    "the energy feature": (MaskedFeatures, {"masked": (20, 21)}),
    "the unstable-mode coordinates": (MaskedFeatures, {"masked": (21, 27)}),
    "separate clipping": (JointClip, {}),
}
FIVE_LINK_VARIANTS = {
    "nothing": (FastRecipe, {}),
    "the reward for capturability": (FastRecipe, {"capture_share": 0.0}),
    "the logarithmic scale": (FastRecipe, {"features": "swingup"}),
}
#: The keys of each variant table identify the stored rows.
VARIANTS = {3: THREE_LINK_VARIANTS, 5: FIVE_LINK_VARIANTS}
#: The printed names that differ from those keys.
LABELS = {"long decisions (10 ms instead)": "long training steps (10 ms instead)", "finishing": "the `REFINE` phase"}
STEP_BUDGETS = {3: 5_000_000, 5: 12_000_000}


def measure_ablation(links, without, seed):
    recipe_class, changes = VARIANTS[links][without]
    recipe = recipe_class.for_rig(Rig(links), **{"steps": STEP_BUDGETS[links], **changes})
    progress = Progress()
    score = evaluate_swingup(recipe.train(seed, progress))
    return {"held": score.held, "steps": progress.steps, "seconds": round(progress.seconds, 1)}


if __name__ == "__main__":
    args = parse_options(__doc__, links=list(VARIANTS), seeds=[0, 1, 2])
    cases = [
        {"links": links, "without": name, "seed": seed}
        for links in args.links
        for seed in args.seeds
        for name in VARIANTS[links]
    ]
    results = run_missing_cases(measure_ablation, cases, args.results / "ablations.jsonl", args.jobs)
    rows = [
        [links, LABELS.get(name, name), format_column(runs, "held"), format_column(runs, "seconds", ".1f")]
        for (links, name), runs in group_rows(results, "links", "without").items()
    ]
    print_table(["links", "without", "held of 50", "seconds"], rows)
