"""Run a policy's controller in real time, in MuJoCo's viewer."""

import argparse
import math
import shlex

from sb3_pendulum.cli import arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_policy_selection(parser)
    parser.add_argument(
        "--seconds",
        type=arguments.parse_count,
        help="stop after this many seconds (default: when the window is closed)",
    )


def run(args: argparse.Namespace) -> int:
    from sb3_pendulum.render.viewer import NoDisplayError
    from sb3_pendulum.runs.live_simulation import watch_controller

    stored_run = arguments.open_selected_run(args)
    if stored_run.spec.has_goal:
        print(f"the keys 1 to {stored_run.rig.links} toggle the goal of that link", flush=True)
    try:
        watch_controller(stored_run.load_policy(), args.seconds or math.inf)
    except NoDisplayError:
        task_option = " --task equilibria" if stored_run.spec.has_goal else ""
        base_option = f" --base {args.base}" if args.base else ""
        source = (
            f"--pretrained --links {stored_run.rig.links}{task_option}{base_option}"
            if args.pretrained
            else shlex.quote(str(args.run))
        )
        command = f"sb3-pendulum evaluate {source} --video swingup.mp4"
        raise NoDisplayError(f"there is no display to open a window on; for a video, run: {command}") from None
    return 0
