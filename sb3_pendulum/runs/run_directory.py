"""Locating and opening stored policies: run directories, saved models, saved plans and shipped policies."""

from dataclasses import dataclass
from pathlib import Path

from sb3_pendulum.control.predictor import PolicyPredictor
from sb3_pendulum.control.tracker import TrajectoryTracker
from sb3_pendulum.evaluation.model_inspection import require_link_count
from sb3_pendulum.migrations import Json
from sb3_pendulum.model.base_keys import BASE_KEYS, DEFAULT_BASE
from sb3_pendulum.model.rig import DEFAULT_LINKS, Rig, RigLike
from sb3_pendulum.ppo import MlpPolicy
from sb3_pendulum.runs import policy_files
from sb3_pendulum.runs.run_record import read_record, report_damaged_record
from sb3_pendulum.tasks import TASKS
from sb3_pendulum.tasks.policy_spec import PolicySpec
from sb3_pendulum.validation import validate_choices

PRETRAINED_DIRECTORY = Path(__file__).parent.parent / "pretrained"
#: The glob patterns of a `run.json` in each parent of a run directory, up to the output directory.
_NESTED_RECORD_PATTERNS = ("*/run.json", "*/*/run.json", "*/*/*/run.json")


def get_run_directory(root: Path, task: str, links: int) -> Path:
    """Return the directory under `root` for this task and link count. Each seed has a subdirectory in it."""
    return (root if task == "swingup" else root / task) / f"links_{links}"


def get_pretrained_root(base: str) -> Path:
    """Return the `root` of `get_run_directory` for the shipped policies of `base`."""
    return PRETRAINED_DIRECTORY if base == DEFAULT_BASE else PRETRAINED_DIRECTORY / base


@dataclass(frozen=True)
class StoredRun:
    """A stored policy and its metadata. It is read from JSON and weights only, without unpickling code.

    Attributes:
        path: A run directory, the `.zip` of a saved model, or the `.npz` of a saved plan.
        record: The contents of `run.json`. For a saved model it has only `policy`, and for a saved plan it is empty.
        spec: The policy's task, rig and method.
    """

    path: Path
    record: Json
    spec: PolicySpec

    @property
    def rig(self) -> Rig:
        return self.spec.require_rig()

    @property
    def is_finished(self) -> bool:
        return self.path.is_file() or self.record["result"] is not None

    @classmethod
    def open(
        cls, path: str | Path, links: int | None = None, rig: RigLike = None, require_certain_rig: bool = False
    ) -> StoredRun:
        """Open a run directory, a saved model or a saved plan.

        A stock SB3 model records only the rig that it was created on, also if it was then trained on another.

        Args:
            path: The run directory, the `.zip` or the `.npz`.
            links: The number of links. For a stock model, or one without a rig, this selects the default rig.
            rig: The rig of such a model.
            require_certain_rig: Reject a stock model unless `links` or `rig` is given.
        """
        path = Path(path)
        if path.name == "run.json" or (path.name == "policy.zip" and path.with_name("run.json").is_file()):
            path = path.parent
        elif not path.exists() and Path(f"{path}.zip").is_file():
            path = Path(f"{path}.zip")
        if path.is_file() and path.suffix != ".npz":
            policy_config, spec = policy_files.read_model_metadata(path, links, rig, require_certain_rig)
            return cls(path, {"policy": policy_config}, spec)
        run = cls(path, {}, policy_files.load_library(path).spec) if path.is_file() else cls._open_directory(path)
        require_link_count(run.rig.links, links)
        if rig is not None:
            raise ValueError(f"{path} records its rig: omit --rig")
        return run

    @classmethod
    def open_for_controller(cls, path: str | Path, links: int | None, rig: RigLike) -> tuple[StoredRun, RigLike]:
        """The run, and the `rig` for `create_pipeline`: None if it has served as the rig of a stock model."""
        try:
            run = cls.open(path, require_certain_rig=True)
        except ValueError:
            # Either `path` does not record its rig, or it is damaged and this raises the same error again.
            return cls.open(path, links, rig, require_certain_rig=True), None
        require_link_count(run.rig.links, links)
        return run, rig

    @classmethod
    def _open_directory(cls, directory: Path) -> StoredRun:
        path = directory / "run.json"
        if not path.is_file():
            nested_paths = [match for pattern in _NESTED_RECORD_PATTERNS for match in directory.glob(pattern)]
            example = min(nested_paths).parent if nested_paths else Path("runs", "links_3", "seed_0")
            problem = "has no run.json" if directory.exists() else "does not exist"
            raise FileNotFoundError(
                f"{directory} {problem}: pass a saved .zip or .npz, or a run directory such as {example}"
            )
        record = read_record(directory)
        if "algorithm" in record:
            raise ValueError(
                f"{directory} is a run of {record['algorithm']}, not of sb3-pendulum train: only compare reads it"
            )
        with report_damaged_record(directory):
            validate_choices("task", [record["task"]], TASKS)
            spec = PolicySpec(
                record["task"],
                Rig(**record["rig"]),
                trial=bool(record["recipe"].get("trial")),
                method=policy_files.get_method(record["policy"]),
                covers_imperfections=bool(record.get("covers_imperfections")),
            )
        return cls(directory, record, spec)

    @classmethod
    def open_pretrained(cls, links: int, task: str = "swingup", base: str = DEFAULT_BASE) -> StoredRun:
        validate_choices("task", [task], TASKS)
        validate_choices("base", [base], BASE_KEYS)
        root = get_pretrained_root(base)
        task_directory = get_run_directory(root, task, 1).parent
        if not task_directory.is_dir():
            raise ValueError(f'no policy is shipped for the {task} task with base = "{base}": train one')
        link_counts = sorted(int(path.name.removeprefix("links_")) for path in task_directory.glob("links_*"))
        if isinstance(links, bool) or links not in link_counts:
            raise ValueError(
                f"no policy is shipped for {links!r} links: choose from {', '.join(map(str, link_counts))}"
            )
        return cls.open(get_run_directory(root, task, int(links)))

    def load_policy(self) -> MlpPolicy | PolicyPredictor:
        """Return the stored policy. It has SB3's `predict`, and carries its spec."""
        if self.path.is_file() and self.path.suffix == ".npz":
            return PolicyPredictor(TrajectoryTracker(policy_files.load_library(self.path)))
        return self.load_network()

    def load_network(self) -> MlpPolicy:
        """Return the SB3 policy of a run directory or a saved model."""
        if not self.is_finished:
            raise ValueError(f"the run in {self.path} has not finished: repeat its train command to resume it")
        candidates = (self.path, self.path / "weights.npz")
        weights_path = next((path for path in candidates if path.is_file()), self.path / "policy.zip")
        if not weights_path.exists():
            raise FileNotFoundError(f"{weights_path} is missing: restore it, or train again with --overwrite")
        try:
            return policy_files.build_network(self.record["policy"], self.spec, weights_path)
        except policy_files.CORRUPT_FILE_ERRORS as error:
            reason = str(error).splitlines()[0] if str(error) else type(error).__name__
            source = "its metadata" if self.path.is_file() else "run.json"
            raise ValueError(
                f"{weights_path} is damaged, or is not the {self.rig.links}-link policy that {source} describes "
                f"({reason})"
            ) from None


def load_pretrained(links: int = DEFAULT_LINKS, task: str = "swingup", base: str = DEFAULT_BASE) -> MlpPolicy:
    """Return a policy that ships with the package, for the default rig.

    Call `predict(observation, deterministic=True)` on it with the plain env's observations. To train it further on
    your own rig, pass it to `train_swingup` as `start_from`.

    Args:
        links: The number of links.
        task: `"swingup"` or `"equilibria"`.
        base: `"cart"`, or `"rotary"` for the default rotary rig.
    """
    return StoredRun.open_pretrained(links, task, base).load_network()
