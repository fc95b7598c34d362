"""The fingerprint of an environment."""

from rollout_service.envs.fingerprint import compute_environment_fingerprint
from rollout_service.settings import EnvSettings


def write_environment(directory, answer=1):
    (directory / "grading").mkdir(parents=True, exist_ok=True)
    (directory / "shop.py").write_text("from grading.rules import ANSWER\nclass Shop: ...")
    (directory / "grading" / "rules.py").write_text("from .answers import ANSWER")
    (directory / "grading" / "answers.py").write_text(f"ANSWER = {answer}")


def compute_fingerprint(directory, **settings):
    return compute_environment_fingerprint(object, EnvSettings(target=f"{directory}/shop.py:Shop", **settings), None)


def test_fingerprint_changes_with_options_and_indirectly_imported_files(tmp_path):
    write_environment(tmp_path)
    fingerprints = {compute_fingerprint(tmp_path), compute_fingerprint(tmp_path, options={"level": 2})}
    write_environment(tmp_path, answer=2)
    assert len(fingerprints | {compute_fingerprint(tmp_path)}) == 3


def test_fingerprint_ignores_the_location_unrelated_files_and_instance_limits(tmp_path):
    write_environment(tmp_path / "first")
    write_environment(tmp_path / "second")
    (tmp_path / "second" / "train.py").write_text("STEPS = 3")
    assert compute_fingerprint(tmp_path / "first") == compute_fingerprint(tmp_path / "second", max_instances=2)
