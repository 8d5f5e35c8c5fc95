"""A download that keeps coming may take any time. This takes over four minutes, so it is not among the usual tests."""

import http.server
import threading
import time

import tokpack

SECONDS = 250


class Trickling(http.server.BaseHTTPRequestHandler):
    """Serves one file slowly, and only from its start."""

    def do_HEAD(self):
        size = len(self.server.content)
        self.send_response(206 if "Range" in self.headers else 200)
        self.send_header("Content-Length", size)
        self.send_header("Content-Range", f"bytes 0-{size - 1}/{size}")
        self.end_headers()

    def do_GET(self):
        self.server.downloads += 1
        self.do_HEAD()
        for byte in self.server.content:
            self.wfile.write(bytes([byte]))
            time.sleep(SECONDS / len(self.server.content))


def test_a_plan_that_takes_minutes_to_fetch_loads(tmp_path):
    plan = tokpack.pack([3, 2, 4], 8, output=tmp_path / "a.plan")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Trickling) as server:
        server.content, server.downloads = (tmp_path / "a.plan").read_bytes(), 0
        threading.Thread(target=server.serve_forever, daemon=True).start()
        assert list(tokpack.PackPlan.load(f"http://127.0.0.1:{server.server_port}/a.plan")) == list(plan)
        assert server.downloads == 1
        server.shutdown()
