import pytest

from tests.managed.fake_llama_server import FakeLlamaServer
from tests.support.checkpoints import get_checkpoint_directory
from tests.support.gguf_files import write_header


@pytest.fixture
def llama_server(tmp_path):
    return FakeLlamaServer(tmp_path)


@pytest.fixture(scope="session")
def gguf(tmp_path_factory):
    return write_header(tmp_path_factory.mktemp("gguf") / "tiny.gguf", get_checkpoint_directory("tiny"))
