"""The `rollout check` command."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit


def check_command(
    file: Annotated[
        Path, Argument(exists=True, dir_okay=False, help="The group file to check. It has one JSON group per line.")
    ],
) -> None:
    """Check the token invariants of every group in a file.

    The exit code is 1 if an invariant is violated, a line is not a group, or the file is empty.
    """
    raise Exit(0 if check_file(file) else 1)


def check_file(path: Path) -> bool:
    """Print the problems of the group file at `path` and a summary. Return True if it has groups and no problems."""
    from rollout_client import FormatError, check_group
    from rollout_client.wire import parse_group, read_group_lines

    group_count = 0
    trajectory_count = 0
    token_count = 0
    problem_count = 0
    buffered_problems: list[str] = []  # Buffered until one valid group shows that this is a group file.
    for line_number, line in read_group_lines(path):
        try:
            group = parse_group(line)
        except FormatError as error:
            problems = [str(error)]
        else:
            problems = [f"task {group.task_id}: {violation}" for violation in check_group(group)]
            group_count += 1
            trajectory_count += len(group.trajectories)
            token_count += sum(turn.end - turn.start for trajectory in group.trajectories for turn in trajectory.turns)
        problem_count += len(problems)
        buffered_problems += (f"{path}:{line_number}: {problem}" for problem in problems)
        if group_count and buffered_problems:
            print("\n".join(buffered_problems))
            buffered_problems.clear()
    if buffered_problems:
        print(f"{buffered_problems[0]} (no line of this file is a readable group)")
        return False
    if problem_count:
        result = f"{problem_count} problems"
    else:
        result = "all invariants hold" if group_count else "nothing to check"
    print(f"{group_count} groups, {trajectory_count} trajectories, {token_count} trained tokens: {result}")
    return bool(group_count) and not problem_count
