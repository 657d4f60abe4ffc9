"""Every conversion from a format of an earlier release. Files stay as they are, and are converted as they are read."""

import math
from collections.abc import Mapping
from typing import Any

from sb3_pendulum.model.rig import Rig
from sb3_pendulum.tasks.continuation import compute_continuation_settings

#: The version of run directories, checkpoints and saved plans. Every release reads all earlier versions.
FORMAT_VERSION = 3

type Json = dict[str, Any]

#: Planned policies of format 2 do not store their `FallbackTuning`. They were made with these values.
FORMAT_2_FALLBACK: Json = {
    "damper": {
        "energy_cost": 30.0,
        "position_cost": 3.0,
        "blend_energy": 0.4,
        "centering_factor": 0.5,
        "friction_compensation": 0.8,
        "friction_sharpness": 20.0,
    },
    "safety": {
        "position_fraction": 0.95,
        "min_position_fraction": 0.4,
        "braking_fraction": 0.8,
        "reaction_periods": 2.0,
        "min_reaction_seconds": 0.01,
    },
}
#: Attributes that a stored `SeparateClipPPO` may lack, each with the value that keeps the behaviour of such a model.
_ADDED_PPO_ATTRIBUTES = {"selected_recipe": "reference", "value_threshold": math.inf, "min_std_ratio": 0.0}
#: The default budgets of format 1: in schedules for the fast recipe, and in steps by link count for the reference one.
_FORMAT_1_SCHEDULE_COUNT = 20
_FORMAT_1_REFERENCE_STEPS = {1: 2_000_000, 2: 8_000_000, 3: 20_000_000}
_FORMAT_1_STEP_SECONDS = 0.01


def migrate_run_record(record: Json) -> Json:
    """The contents of a `run.json` of any version up to the current one, in the current format."""
    while record["format_version"] != FORMAT_VERSION:
        version = record["format_version"]
        record = {**_RECORD_MIGRATIONS[version](record), "format_version": version + 1}
    return record


def _migrate_record_from_1(record: Json) -> Json:
    """Format 2 adds the task and the requested options. A rig key that is missing takes its default in any case."""
    recipe, result = dict(record["recipe"]), record["result"]
    if recipe["name"] == "fast":
        recipe.pop("retries", None)
        recipe["capture_share"] = recipe.pop("poise_share", 0.0)
        recipe.update(robust=recipe["spread"] is not None, features=record["policy"]["features"])
        schedule_steps = round(recipe["schedule"] * recipe["period"] / _FORMAT_1_STEP_SECONDS)
        default_steps = _FORMAT_1_SCHEDULE_COUNT * schedule_steps
    else:
        default_steps = _FORMAT_1_REFERENCE_STEPS[min(record["rig"]["links"], 3)]
    # Format 1 has no trial. That option is left out, so that it matches the command that started the run.
    options = {
        "reference": recipe["name"] == "reference",
        "robust": recipe.get("robust", False),
        "steps": None if recipe["steps"] == default_steps else recipe["steps"],
    }
    if result is not None:
        counts = f"held {result['held']} of {result['starts']} starts, mean return {result['mean_return']:.0f}"
        summary = f"{counts}: {'solved' if result['solved'] else 'not solved'}"
        result = {**result, "method": "learned from reward", "missing": "", "summary": summary}
    return {**record, "task": "swingup", "asked": options, "recipe": recipe, "result": result}


def _migrate_record_from_2(record: Json) -> Json:
    """Format 3 renames the planned recipes and their method."""
    recipe = {**record["recipe"], "name": record["recipe"]["name"].replace("taught", "planned")}
    result = record["result"]
    if result is not None and result.get("method") == "taught by the planner":
        result = {**result, "method": "planned"}
    return {**record, "recipe": recipe, "result": result}


_RECORD_MIGRATIONS = {1: _migrate_record_from_1, 2: _migrate_record_from_2}


def migrate_progress(data: Json, link_count: int, model_step_count: int) -> Json:
    """A checkpoint's `progress.json` in the current format. Formats 1 and 2 have no version key.

    Args:
        data: Its contents.
        link_count: Of the run's rig.
        model_step_count: The `num_timesteps` of the checkpoint's model, which in format 1 counts training steps.
    """
    if "format_version" in data:
        return data
    best = data.get("best")
    return {
        "format_version": FORMAT_VERSION,
        "steps": data["steps"],
        "seconds": data["seconds"],
        "passed": data.get("passed", False),
        "failure": _convert_failure(data.get("missing")),
        "state": {
            "restart_count": data["restarts"],
            "start_step": data["earlier_steps"],
            "training_step_count": data.get("decisions", model_step_count),
            "has_found_swing": data.get("finishing", False),
            "failure_count": data.get("misses", 0),
        },
        "best": best
        and {"score": best["merit"], "failure": _convert_failure(best["missing"]), "weights": best["weights"]},
        "goals": {
            goal or "U" * link_count: {
                "attempt_count": part["tries"],
                "best_attempt": part["best"],
                "score": part["merit"],
                "failure": _convert_failure(part["missing"]),
                "direct_attempts": part.get("direct"),
            }
            for goal, part in data.get("parts", {}).items()
        },
        "rows": data["rows"],
    }


def _convert_failure(message: str | None) -> Json | None:
    return {"kind": "unknown", "message": message} if message else None


def read_policy_spec_data(attributes: Mapping[str, Any]) -> Json | None:
    """The `PolicySpec` of a model of format 1 as JSON data, from the `rig` among the model's `attributes`."""
    return {"task": "swingup", "rig": attributes["rig"]} if isinstance(attributes.get("rig"), dict) else None


def migrate_ppo_attributes(attributes: Mapping[str, Any]) -> Json:
    """The attributes that a stored `SeparateClipPPO` lacks. `attributes` is the JSON in its zip."""
    added: Json = {name: value for name, value in _ADDED_PPO_ATTRIBUTES.items() if name not in attributes}
    # Before format 3, a `rig` without a `reward_scale` marks a model that has the fast recipe's training settings.
    has_features = "sb3_pendulum.recipes.features" in str(attributes["policy_kwargs"].get("features_extractor_class"))
    if has_features and "rig" in attributes and attributes.get("reward_scale") is None:
        added["settings_on_load"] = compute_continuation_settings(Rig(**attributes["rig"]))
    return added
