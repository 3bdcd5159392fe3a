"""Tests that `org/name:quant` downloads only the GGUF header, using a mock hub."""

import os
import shutil

import pytest

from tests.support.checkpoints import get_checkpoint_directory
from tests.support.gguf_files import write_header
from tests.support.hub import COMMIT, serve_fake_hub

REQUEST = '{"messages": [{"role": "user", "content": "Hi"}]}'


@pytest.fixture
def hub(tmp_path):
    with serve_fake_hub(tmp_path) as hub:
        directory = hub.root / "org/model-GGUF"
        (directory / "Q8_0").mkdir(parents=True)
        for name, shards in {"m-Q4_K_M.gguf": 1, "Q8_0/m-Q8_0.gguf": 2}.items():

            def edit_metadata(writer, name=name):
                writer.add_description("A header of several ranges. " * 200_000)
                writer.add_chat_template(name + "{{ messages[0].content }}")

            write_header(
                directory / name, get_checkpoint_directory("tiny"), shards=shards, edit=edit_metadata
            )
        yield hub


def run_render_command(hub, model, **options):
    result = hub.run_turnwright_cli("render", model, "-", input=REQUEST, **options)
    return result.stdout if result.returncode == 0 else result.stderr


def test_hub_gguf_downloads_only_header_and_caches_it(hub):
    os.truncate(hub.root / "org/model-GGUF/m-Q4_K_M.gguf", 40 << 30)
    assert "offline" in run_render_command(hub, "org/model-GGUF:Q4_K_M", offline=True)
    for model in ("org/model-GGUF:q4_k_m", "org/model-GGUF"):
        for offline in (False, True):
            assert run_render_command(hub, model, offline=offline).startswith("m-Q4_K_M.ggufHi")
    assert hub.sent == [("org/model-GGUF/m-Q4_K_M.gguf", 4 << 20)] * 2


@pytest.mark.parametrize("ranges", [True, False])
def test_split_gguf_in_subdirectory_reads_first_shard(hub, ranges):
    hub.ranges = ranges
    assert run_render_command(hub, "org/model-GGUF:Q8_0").startswith("Q8_0/m-Q8_0.ggufHi")
    assert {name for name, _ in hub.sent} == {"org/model-GGUF/Q8_0/m-Q8_0-00001-of-00002.gguf"}


def test_gguf_in_hub_cache_is_not_downloaded(hub):
    shutil.copytree(hub.root / "org/model-GGUF", hub.home / f"hub/models--org--model-GGUF/snapshots/{COMMIT}")
    for offline in (False, True):
        assert run_render_command(hub, "org/model-GGUF:Q8_0", offline=offline).startswith(
            "Q8_0/m-Q8_0.ggufHi"
        )
    assert hub.sent == []


def test_unknown_name_or_truncated_gguf_reports_one_line_error(hub):
    os.truncate(hub.root / "org/model-GGUF/m-Q4_K_M.gguf", 4 << 20)
    causes = {
        "org/model-GGUF:Q2_K": "It has Q8_0/m-Q8_0-00001-of-00002.gguf, m-Q4_K_M.gguf.",
        "org/absent:Q4_0": "downloading it from the hub failed",
        "org/model-GGUF": "m-Q4_K_M.gguf of org/model-GGUF is truncated",
        "models/mistyped.gguf": "does not exist",
    }
    for model, cause in causes.items():
        [line] = run_render_command(hub, model).splitlines()
        assert cause in line
    assert not list(hub.home.rglob("*.gguf"))


def test_doctor_accepts_hub_id_with_quant(hub):
    assert (
        '"target": "org/model-GGUF:Q8_0"'
        in hub.run_turnwright_cli("doctor", "org/model-GGUF:Q8_0", "--json").stdout
    )
