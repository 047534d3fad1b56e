import socket
import subprocess
import sys
from pathlib import Path

import pytest

import kdepjax as kd


def run_together(*argument_lists):
    options = {"cwd": Path(__file__).parent.parent, "stderr": subprocess.PIPE, "text": True}
    processes = [subprocess.Popen([sys.executable, "-m", "tests.devices", *own], **options) for own in argument_lists]
    try:
        for process in processes:
            errors = process.communicate(timeout=900)[1]
            assert process.returncode == 0, errors
    finally:
        for process in processes:
            process.kill()


@pytest.mark.slow
def test_four_devices_give_the_result_of_one():
    run_together([])


@pytest.mark.slow
def test_two_processes_give_the_result_of_one():
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = str(server.getsockname()[1])
    run_together(["0", port], ["1", port])


def test_a_mesh_must_be_one():
    with pytest.raises(TypeError, match="Mesh"):
        kd.hsic(range(5), range(5), mesh=4)
