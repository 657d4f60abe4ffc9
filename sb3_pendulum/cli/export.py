"""Write a policy and its controller as ONNX files, and as C, and score the written files."""

import argparse
from dataclasses import replace
from pathlib import Path

from sb3_pendulum.atomic_io import Outputs
from sb3_pendulum.cli import arguments
from sb3_pendulum.cli.output import print_diagnostic, print_standard_trial


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_policy_selection(parser)
    parser.add_argument(
        "--out",
        type=Path,
        metavar="FILE.onnx",
        help="the policy's file; the others go next to it (default: in the run)",
    )
    parser.add_argument("--c", action="store_true", help="also generate plain C")
    parser.add_argument(
        "--name", default="controller", help="names the controller's files and C functions (default: controller)"
    )
    arguments.add_overwrite(parser)


def run(args: argparse.Namespace) -> int:
    from sb3_pendulum.export.c_names import validate_c_name
    from sb3_pendulum.export.c_source import export_c, is_generated_c
    from sb3_pendulum.export.onnx import export_onnx, require_module

    validate_c_name(args.name)
    if args.out is not None and args.out.suffix != ".onnx":
        raise ValueError(f"--out must end in .onnx, got {args.out.name!r}")
    require_module("onnx")
    from sb3_pendulum.control.policy import PolicyFunction
    from sb3_pendulum.evaluation.control_policies import create_policy_pipeline, extract_policy
    from sb3_pendulum.evaluation.dispatch import Result
    from sb3_pendulum.evaluation.exported import score_controller_file, score_policy_file

    stored_run, changed_rig = arguments.open_selected_controller(args)
    policy_path = args.out or arguments.get_output_path(args, stored_run, "policy.onnx")
    controller_name = f"{args.name}.onnx"
    controller_path = (
        args.out.with_name(controller_name)
        if args.out
        else arguments.get_output_path(args, stored_run, controller_name)
    )
    c_paths = [policy_path.with_suffix(".c"), controller_path.with_suffix(".c"), controller_path.with_suffix(".h")]
    paths = [policy_path, controller_path, *(c_paths if args.c else [])]
    # C that an earlier export generated from one of these ONNX files would be stale.
    sibling_paths = [*c_paths, policy_path.with_suffix(".h")]
    stale_paths = [path for path in sibling_paths if path not in paths and is_generated_c(path)]
    outputs = Outputs("export", [*paths, *stale_paths], args.overwrite)
    outputs.check()

    policy = extract_policy(stored_run.load_policy())
    pipeline = create_policy_pipeline(policy, changed_rig)
    policy_function = PolicyFunction(policy)
    with outputs.stage() as staged_paths:
        export_onnx(policy_function, staged_paths[policy_path])
        export_onnx(pipeline, staged_paths[controller_path])
        if args.c:
            export_c(pipeline, staged_paths[controller_path], args.name, staged_paths[policy_path])
        results: list[tuple[Path, Result]] = []
        # A policy trained with the option "trial" requires the state estimator, so only its controller is scored.
        if not stored_run.spec.trial:
            results.append((policy_path, score_policy_file(staged_paths[policy_path], stored_run.spec)))
        controller_spec = replace(stored_run.spec, rig=pipeline.rig)
        results.append((controller_path, score_controller_file(staged_paths[controller_path], controller_spec)))

    for function, path in ((policy_function, policy_path), (pipeline, controller_path)):
        inputs = ", ".join(f"{name}[batch, {width}]" for name, width in function.inputs.items())
        print(f"{path}: {inputs} -> {', '.join(function.outputs)}")
    print(f"call either every {1000 * pipeline.rig.period:g} ms; the command is in {pipeline.rig.command_unit}")
    if args.c:
        print(f"{c_paths[0]}: the policy as the C function policy(), for a batch of 1")
        print(f"{c_paths[1]}, {c_paths[2]}: the controller as {args.name}_reset() and {args.name}_step()")
    for path in stale_paths:
        print(f"{path}: removed, because it belonged to the previous export")
    for path, result in results:
        print(f"{path}: {str(result).splitlines()[-1]}")
        print_standard_trial(result, f"{path}: ")
    failed_paths = [path for path, result in results if not result.solved]
    if policy_path in failed_paths:
        print_diagnostic("error", "this policy does not solve its task: do not run these files on a rig")
    elif failed_paths:
        advice = "" if stored_run.spec.trial else ". Train with --trial for a controller"
        print_diagnostic("error", f"{controller_path} fails the trial: do not run it on a rig{advice}")
    return int(bool(failed_paths))
