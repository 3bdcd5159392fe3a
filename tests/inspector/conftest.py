from tests.server.conftest import server_log, start_chat_server, start_server
from tests.server.test_processes import start_process

__all__ = ["server_log", "start_chat_server", "start_process", "start_server"]
