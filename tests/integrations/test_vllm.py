"""The plugin against the real vLLM, which tests/requirements-vllm.txt installs into .vllm.

Importing vLLM patches PyTorch and sets environment variables, so it gets processes of its own.
"""

import http.client
import json
import os
import signal
import socket
import subprocess
import sys
import time

import cpu_setup
import pytest

needs_vllm = pytest.mark.skipif(
    not (cpu_setup.VLLM / "vllm").is_dir(), reason="vLLM is not in .vllm; see tests/requirements-vllm.txt"
)


@needs_vllm
def test_with_the_real_vllm(tmp_path):
    files = [cpu_setup.HERE / f"with_{name}.py" for name in ("vllm", "attention", "engine")]
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "--show-capture=no", *files]
    run = subprocess.run(command, env=cpu_setup.environment(tmp_path), capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr


@needs_vllm
def test_a_server_needs_only_the_switch(tmp_path):
    import engines

    tokens, _ = engines.expected(engines.saved_model(tmp_path / "model", "llama"))
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = engines.ARGUMENTS | {"host": "127.0.0.1", "port": port, "dtype": "float32", "enforce_eager": True}
    (tmp_path / "options.yaml").write_text(json.dumps(options | {"compilation_config": {"custom_ops": ["none"]}}))
    command = ["-m", "vllm.entrypoints.cli.main", "serve", tmp_path / "model", "--config", tmp_path / "options.yaml"]
    request = {"prompt": engines.PROMPTS, "max_tokens": engines.STEPS, "temperature": 0, "return_token_ids": True}
    environment, log = cpu_setup.environment(tmp_path) | {"ROPEKIT_VLLM": "1"}, tmp_path / "log.txt"
    with log.open("w") as output:
        server = subprocess.Popen(
            [sys.executable, *command], env=environment, stdout=output, stderr=output, start_new_session=True
        )
    try:
        deadline = time.monotonic() + 600
        while "Application startup complete" not in log.read_text():
            assert server.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.2)
        connection = http.client.HTTPConnection("127.0.0.1", port, timeout=300)
        body = json.dumps(request | {"ignore_eos": True})
        connection.request("POST", "/v1/completions", body, {"Content-Type": "application/json"})
        reply = json.load(connection.getresponse())
    finally:
        if server.poll() is None:
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()
    assert [choice["token_ids"] for choice in reply.get("choices", ())] == tokens, reply
    assert "ropekit fused 2 of 2 attention layers" in log.read_text()


@pytest.mark.parametrize("name", ["ROPEKIT_VLLM", "ROPEKIT_VLLM_PROJECTION"])
def test_the_switches_are_read_before_vllm_is_touched(monkeypatch, name):
    from ropekit.integrations.vllm import register

    monkeypatch.setitem(sys.modules, "vllm", None)  # Importing it would raise.
    for off in ("", "0"):
        monkeypatch.setenv("ROPEKIT_VLLM", off)
        register()
    monkeypatch.setenv("ROPEKIT_VLLM", "1")
    monkeypatch.setenv(name, "yes")
    with pytest.raises(ValueError, match=f"{name} is 'yes', expected 1 or 0"):
        register()
