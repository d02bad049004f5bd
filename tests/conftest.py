import gc
import os
import shutil
from unittest.mock import patch

import pytest
import running
import tiny
import torch
from hypothesis import settings

from tokengraft import tasks

settings.register_profile("seeded", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)  # tensors this small only wait for other threads


def pytest_runtest_setup():
    """A run collects garbage whenever it drops a model. Frozen, the libraries' million objects are not searched."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def pretrained_weights(tmp_path_factory):
    """xdist gives each worker a folder within the session's."""
    own = tmp_path_factory.getbasetemp()
    with patch.object(tiny, "SHARED_FOLDER", own.parent if "PYTEST_XDIST_WORKER" in os.environ else own):
        yield


@pytest.fixture(scope="session", autouse=True)
def assets(tmp_path_factory):
    """Where a hypernetwork's local source is noted."""
    with patch("huggingface_hub.constants.HF_ASSETS_CACHE", str(tmp_path_factory.mktemp("assets"))):
        yield


@pytest.fixture(scope="session")
def english():
    return tiny.documents(tiny.ENGLISH)


@pytest.fixture(scope="session")
def ukrainian():
    return tiny.documents(tiny.UKRAINIAN)


@pytest.fixture(scope="session")
def source_tokenizer(english):
    return tiny.byte_level(english)


@pytest.fixture(scope="session")
def target_tokenizer(english, ukrainian):
    return tiny.byte_level([*ukrainian, *english[:10]], 360)


@pytest.fixture(scope="session")
def source_model(source_tokenizer, english, ukrainian):
    """Knows English, and a little Ukrainian. Shared by all tests: copy it before changing it."""
    return tiny.pretrained(source_tokenizer, [*english, *ukrainian[:10]])


@pytest.fixture(scope="session")
def source_folder(tmp_path_factory, source_tokenizer, source_model):
    return tiny.save(tmp_path_factory.mktemp("source"), source_tokenizer, source_model)


@pytest.fixture
def saved(tmp_path):
    def save(name, content):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return save


@pytest.fixture
def corpus_file(tmp_path, ukrainian):
    return running.write_jsonl(tmp_path / "uk.jsonl", ukrainian)


@pytest.fixture
def workflow(source_folder, corpus_file):
    """Small enough to run in a second or two."""
    return running.tiny_workflow(source_folder, corpus_file)


@pytest.fixture(scope="session")
def finished_outputs(tmp_path_factory, source_folder, ukrainian):
    folder = tmp_path_factory.mktemp("finished")
    content = running.tiny_workflow(source_folder, running.write_jsonl(folder / "uk.jsonl", ukrainian))
    tasks.run(content, name="first", outputs=folder / "outputs")
    return folder / "outputs"


@pytest.fixture
def outputs(tmp_path, finished_outputs):
    """A copy of an outputs folder in which `workflow` has been run under the name `first`."""
    return shutil.copytree(finished_outputs, tmp_path / "outputs", symlinks=True)


@pytest.fixture
def without_pages():
    """A finished run's page is not written, since drawing it costs more than a tiny run's steps."""
    with pytest.MonkeyPatch.context() as patches:
        for name in ("write_run_page", "write_comparison_page"):
            patches.setattr(f"tokengraft.tasks.report.pages.{name}", lambda *_: None)
        yield patches
