"""A loopback HTTP server that dispatches every request to one function."""

import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class HttpResponseError(Exception):
    def __init__(self, message, status=400):
        self.status, self.body = status, {"error": {"message": message}}


@contextmanager
def serve_http(handle_request):
    """Serve `handle_request(handler, body)` on a loopback port and yield the base URL.

    The function returns a status, a body (dict, bytes or iterable of SSE events) and optional headers.
    """

    class Handler(BaseHTTPRequestHandler):
        def log_message(self, *arguments):
            pass

        def do_POST(self):
            size = int(self.headers.get("Content-Length", 0))
            try:
                status, response_body, *headers = handle_request(
                    self, json.loads(self.rfile.read(size) or "{}")
                )
            except HttpResponseError as error:
                status, response_body, headers = error.status, error.body, []
            with suppress(ConnectionError):
                self.send_response(status)
                for header in headers:
                    self.send_header(*header)
                self.end_headers()
                if isinstance(response_body, dict | bytes):
                    self.wfile.write(
                        response_body
                        if isinstance(response_body, bytes)
                        else json.dumps(response_body).encode()
                    )
                    return
                for event in response_body:
                    text = event if isinstance(event, str) else json.dumps(event)
                    self.wfile.write(f"data: {text}\n\n".encode())

        do_GET = do_HEAD = do_POST

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
