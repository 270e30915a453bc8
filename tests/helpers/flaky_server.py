"""A file server on the loopback address that can drop connections and ignore ranges."""

import hashlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from osrbench.data.download import RemoteFile


class RangeRequestHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        requested_offset = int(self.headers.get("Range", "bytes=0-").removeprefix("bytes=").removesuffix("-"))
        server.requests.append((self.path, requested_offset))
        if server.interruptions:
            status, headers, body = server.interruptions.pop(0)
            self.send_response(status)
            for name, value in {"Content-Length": len(body), **headers}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)
            return
        content = server.files.get(self.path)
        offset = requested_offset if server.supports_ranges else 0
        if content is None or offset >= len(content):
            self.send_error(404 if content is None else 416)
            return
        self.send_response(206 if offset else 200)
        self.send_header("Content-Length", len(content) - offset)
        self.end_headers()
        byte_limit = server.byte_limits.pop(0) if server.byte_limits else None
        self.wfile.write(content[offset:][:byte_limit])

    def log_message(self, *_):
        pass


class FlakyServer(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), RangeRequestHandler)
        self.files = {}
        self.requests = []  # The path and the requested offset of each request.
        self.byte_limits = []  # The number of bytes after which each of the next connections is dropped.
        self.interruptions = []  # The status, headers and body of each of the next responses.
        self.supports_ranges = True

    def add_file(self, name, content, algorithm="sha256"):
        self.files[f"/{name}"] = content
        checksum = f"{algorithm}:{hashlib.new(algorithm, content).hexdigest()}"
        return RemoteFile(f"http://127.0.0.1:{self.server_port}/{name}", checksum, len(content))
