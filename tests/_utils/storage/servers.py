"""An S3 server and an HTTP server on 127.0.0.1, which record requests and inject faults."""

import logging
import socket
import threading
import uuid
from collections.abc import Callable
from typing import NamedTuple

from werkzeug.exceptions import NotFound
from werkzeug.serving import make_server
from werkzeug.utils import send_file
from werkzeug.wrappers import Request, Response

SECRET = "dummy/secret+0123456789"


class Exchange(NamedTuple):
    method: str
    path: str
    byte_range: str | None
    body_bytes: int
    authorization: str


class Server:
    """Serves a WSGI application. `intercept(request, forward)` may replace the handling of a request."""

    def __init__(self, application):
        logging.getLogger("werkzeug").setLevel(logging.CRITICAL)
        self.exchanges: list[Exchange] = []
        self.intercept: Callable | None = None
        self._application, self._lock = application, threading.Lock()
        self._server = make_server("127.0.0.1", 0, self._respond, threaded=True)
        self.endpoint = f"http://127.0.0.1:{self._server.port}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def stop(self):
        self._server.shutdown()
        self._server.server_close()

    def count_downloaded_bytes(self):
        return sum(exchange.body_bytes for exchange in self.exchanges)

    def _respond(self, environ, start_response):
        request = Request(environ)

        def forward():
            with self._lock:  # moto checks a condition and writes in separate steps.
                return Response.from_app(self._application, environ, buffered=True)

        response = self.intercept(request, forward) if self.intercept else forward()
        body_bytes = int(response.content_length or 0) if request.method == "GET" else 0
        byte_range, authorization = request.headers.get("Range"), request.headers.get("Authorization", "")
        self.exchanges.append(Exchange(request.method, request.path, byte_range, body_bytes, authorization))
        return response(environ, start_response)


class S3Server(Server):
    def __init__(self):
        import s3fs
        from moto.moto_server.werkzeug_app import create_backend_app

        super().__init__(create_backend_app("s3"))
        self.options = {
            "key": "dummy-key",
            "secret": SECRET,
            "endpoint_url": self.endpoint,
            "config_kwargs": {"retries": {"total_max_attempts": 2}},
        }
        self.filesystem = s3fs.S3FileSystem(**self.options, use_listings_cache=False)

    def create_bucket(self):
        name = uuid.uuid4().hex
        self.filesystem.call_s3("create_bucket", Bucket=name)
        return f"s3://{name}"

    def list_keys(self, url):
        return [key.partition("/")[2] for key in self.filesystem.find(url)]


def serve_directory(directory):
    @Request.application
    def send_path(request):
        path = directory / request.path.lstrip("/")
        return send_file(path, request.environ, conditional=True) if path.is_file() else NotFound()

    return Server(send_path)


def make_error_response(status, code):
    return Response(f"<Error><Code>{code}</Code><Message>{code}</Message></Error>", status, mimetype="text/xml")


def drop_connection(request):
    request.environ["werkzeug.socket"].shutdown(socket.SHUT_RDWR)
    return Response()


def truncate_body(response):
    """Send half of the declared body, after which the server closes the connection."""
    data = response.get_data()
    return Response(iter([data[: len(data) // 2]]), response.status, response.headers)
