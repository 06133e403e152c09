import json
import sys

import pytest

import jfeat
from jfeat import devices
from jfeat.config import PAPER
from jfeat.planning import ranking
from jfeat.planning.rates import PUBLISHED, all_reduce

from support import JFEAT, ROOT, finish, start

H100 = PUBLISHED["h100"]


def plans(config, count, rates=H100):
    return ranking.ranked(config, ranking.shapes_of(count), rates)


def test_a_ring_sends_twice_what_the_others_hold_over_its_slowest_link():
    rates = H100._replace(link=1.0, inner_link=100.0, latency=0)
    assert all_reduce(rates, 800, 8, 1) == 2 * 700 / 100
    assert all_reduce(rates, 1600, 16, 1) == 2 * 1500 / 8  # a node's eight links
    assert all_reduce(rates, 400, 4, 8) == 2 * 300 / 1
    assert all_reduce(rates, 400, 1, 8) == 0


def test_the_papers_search_takes_what_its_operations_do():
    (plan,) = plans(PAPER, 1)
    dense = 10 * 2 * 57e6 * 150_000 * 2048 / H100.int8
    search = next(stage for stage in plan.stages if stage.name == "layer 2 K-means")
    assert 0.4 * dense < search.compute < 0.7 * dense
    assert search.collectives == 0


def test_memory_and_links_decide_the_mesh():
    assert plans(PAPER, 64)[0].mesh == "64x1"
    small = plans(PAPER, 64, H100._replace(memory=8e9))
    assert small[0].model > 1
    assert (small[-1].mesh, small[-1].bound) == ("64x1", "memory: it does not fit")
    wide = jfeat.Config().with_layer(0, crops=4096).with_layer(1, crops=200_000, cells=150_000)
    best, other = plans(wide, 2, H100._replace(node=1, link=1e7))
    assert (best.mesh, other.bound) == ("1x2", "layer 2 K-means: collectives")


def test_the_command_says_where_its_rates_come_from(tmp_path):
    (tmp_path / "a.toml").write_text("[[layers]]\n")
    output = finish(
        start(*JFEAT, "plan", "--devices", 4, "--rate", 1, "--config", tmp_path / "a.toml")
    )
    assert "published figures of an H100" in output
    assert [line.split()[0] for line in output.splitlines()[3:6]] == ["4x1", "2x2", "1x4"]
    assert "layer 2" not in output
    assert "a calibration on 1 x cpu here" in finish(start(*JFEAT, "plan", "--devices", 2))


def test_a_control_group_limits_memory(tmp_path):
    (tmp_path / "job/step").mkdir(parents=True)
    (tmp_path / "job/step/memory.max").write_text("max\n")
    (tmp_path / "job/memory.max").write_text("123456\n")
    (tmp_path / "own").write_text("0::/job/step\n")
    assert devices.host_memory(tmp_path, tmp_path / "own") == 123456


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(8, 1), (16, 4), (32, 8)])
def test_the_papers_step_as_compiled_needs_about_the_planned_memory(shape):
    script, count = ROOT / "tests/planning/compiled.py", shape[0] * shape[1]
    output = finish(start(sys.executable, script, *shape, JAX_NUM_CPU_DEVICES=count))
    found = json.loads(output.splitlines()[-1])
    (plan,) = ranking.ranked(PAPER, [shape], H100._replace(memory=16e9))
    assert 0.5 * plan.needed < found["memory"] < 1.2 * plan.needed < 1.2 * 16e9
    assert found["batch"] < 100e6  # shortlists, where the batch itself has 134 MB
    assert 1228e6 / shape[1] <= found["iteration"] < 2 * 1300e6 / shape[1]
