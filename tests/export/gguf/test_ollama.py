"""Our Modelfile in a real Ollama."""

import os
import shutil
import socket
import subprocess

import httpx
import pytest

from ctx_to_lora.data import ChatFormat
from ctx_to_lora.export import export
from tests.export.cases import build_random_adapter, post_json

pytestmark = pytest.mark.skipif(not shutil.which("ollama"), reason="Ollama is not on the PATH")


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    """The environment of a private Ollama server with a temporary home directory."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        url = f"http://127.0.0.1:{probe.getsockname()[1]}"
    home = str(tmp_path_factory.mktemp("ollama"))
    environment = {"PATH": os.environ["PATH"], "HOME": home, "OLLAMA_HOST": url, "OLLAMA_NO_CLOUD": "1"}
    with subprocess.Popen(["ollama", "serve"], env=environment) as server:
        try:
            with httpx.Client(transport=httpx.HTTPTransport(retries=7), timeout=60) as retrying_client:
                retrying_client.get(url)
            yield environment
        finally:
            server.terminate()


def test_ollama_builds_our_prompts(ollama, base_directory, tmp_path):
    export(build_random_adapter(base_directory), tmp_path / "my notes.gguf", to="gguf")
    subprocess.run(["ollama", "create", "notes", "-f", tmp_path / "my notes.Modelfile"], env=ollama, check=True)
    chat = ChatFormat.from_pretrained(base_directory)
    turns = [{"role": role, "content": f'{{{{ "{role}" }}}}'} for role in ("system", "user", "assistant", "user")]
    takes_system = "system" in chat.template.source
    for messages in (turns[1:2], turns[0 if takes_system else 1 :]):
        request = {
            "model": "notes",
            "messages": messages,
            "stream": False,
            "options": {"num_predict": 1, "num_thread": 1},
        }
        (expected,) = chat.encode_prompts([messages])
        prompt = post_json(ollama["OLLAMA_HOST"], "/api/chat", **request, _debug_render_only=True)["_debug_info"]
        assert chat.tokenizer(prompt["rendered_template"])["input_ids"] == expected
        assert post_json(ollama["OLLAMA_HOST"], "/api/chat", **request)["prompt_eval_count"] == len(expected)
