"""The project's shape: which way imports point, what the wheel holds, and that the manual matches the product."""

import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tokengraft.pipeline.config.workflow import Workflow
from tokengraft.tasks.plan.request import read_request

ROOT = Path(__file__).parents[2]
PACKAGES = ("cli", "pipeline", "tasks", "workflows")
MANUAL = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]


def test_imports_point_one_way():
    command = [Path(sys.executable).with_name("lint-imports"), "--no-cache"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


def test_the_wheel_holds_every_source_file_under_our_own_name(tmp_path):
    for name in PACKAGES:
        shutil.copytree(ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path)
    expected = {
        f"tokengraft/{path.relative_to(tmp_path)}" for name in PACKAGES for path in (tmp_path / name).rglob("*.*")
    }
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "--no-isolation", tmp_path], check=True, capture_output=True
    )
    names = zipfile.ZipFile(next(tmp_path.glob("dist/*.whl"))).namelist()
    assert {name for name in names if ".dist-info/" not in name} == expected


@pytest.mark.parametrize("recipe", sorted(path.stem for path in ROOT.glob("workflows/*.yaml")))
def test_a_recipe_is_a_valid_workflow(recipe):
    assert read_request(recipe, {"language": "uk"}, None).name == recipe


def test_the_reference_names_every_key():
    reference = (ROOT / "docs/workflow.md").read_text()
    keys = Workflow(model="m").select(*Workflow.model_fields)
    assert len(keys) > 50 and not [key for key in keys if f"`{key}`" not in reference]


@pytest.mark.parametrize("page", MANUAL, ids=lambda page: page.name)
def test_the_manuals_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert not [target for target in targets if not (page.parent / target).exists()]
