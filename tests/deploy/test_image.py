"""The Dockerfile's build stage, run by a shell in an empty folder. It downloads the dependencies."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from tests.deploy.support import ROOT, dockerfile, image_variables, moved
from tests.support.servers import missing
from tests.support.spans import attributes, rag


def copy_build_context(folder):
    lines = (ROOT / ".dockerignore").read_text().splitlines()
    assert "*" in lines, "only what is named goes in"
    folder.mkdir()
    for name in (line[1:] for line in lines if line.startswith("!")):
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, folder / name)


def make_base(folder):
    """The base image's Python and pip."""
    if not shutil.which("uv"):
        missing("uv", "run `pip install uv`")
    seed = ["uv", "venv", "--seed", "--no-cache", "--python", sys.executable, folder]
    probe = [folder / "bin/pip", "download", "--no-deps", "--no-cache-dir", "--retries=1", "-d", folder, "hatchling"]
    for command in seed, probe:  # each has its own settings for the index
        if (done := subprocess.run(command, capture_output=True, text=True)).returncode:
            missing("A package index", f"this test downloads the dependencies, and got:\n{done.stderr}")


@pytest.mark.timeout(400)
@pytest.mark.slow
def test_what_the_image_installs_serves_with_the_image_s_variables(tmp_path, network, backend):
    build, final = map(dict, dockerfile())
    paths = {"/opt/tracegrade": tmp_path / "opt", "/var/lib/tracegrade": tmp_path / "volume"}
    copy_build_context(tmp_path / "src")
    make_base(tmp_path / "base")
    variables = os.environ | dict([build["ARG"].split("=")]) | {"PATH": f"{tmp_path}/base/bin:{os.defpath}"}
    # Compiling bytecode would double the test's time.
    command = moved(build["RUN"], paths) + " --no-compile"
    subprocess.run(command, shell=True, cwd=tmp_path / "src", env=variables, check=True)
    shutil.rmtree(tmp_path / "src")

    subprocess.run([tmp_path / "opt/bin/python", "-c", "import anthropic, confluent_kafka"], check=True)
    program, *arguments = json.loads(final["ENTRYPOINT"]) + json.loads(final["CMD"])
    variables = {name: moved(network.local("image", value), paths) for name, value in image_variables().items()}
    variables |= backend.environment | {"TRACEGRADE_SCORERS": "pii_detection", "TRACEGRADE_SETTLE_SECONDS": "0.2"}
    network.start("image", [tmp_path / "opt/bin" / program, *arguments], variables)
    network.wait_for("image", 4318, "/readyz")
    spans = rag()
    network.send("image", [spans])
    assert "eval.pii_detection" in attributes(backend.wait_for(spans[0]))
    network.processes["image"].terminate()
    assert network.processes["image"].wait(25) == 0
