import pytest

from tokengraft.pipeline.system import memory


@pytest.mark.parametrize(
    ("membership", "limited"),
    [
        ("0::/", "memory.max"),
        ("0::/jobs/42/step", "jobs/42/memory.max"),
        ("3:cpu:/\n4:memory:/docker/a", "memory/memory.limit_in_bytes"),
        ("4:memory:/docker/a", "memory/docker/a/memory.limit_in_bytes"),
    ],
)
def test_the_limit_is_the_containers_or_the_jobs(saved, tmp_path, monkeypatch, membership, limited):
    monkeypatch.setattr(memory, "_MEMBERSHIPS", saved("cgroup", membership))
    monkeypatch.setattr(memory, "_CGROUPS", tmp_path / "groups")
    saved("groups/jobs/42/step/memory.max", "max\n")
    assert memory.memory_limit() > 1000
    saved(f"groups/{limited}", "1000\n")
    assert memory.memory_limit() == 1000
