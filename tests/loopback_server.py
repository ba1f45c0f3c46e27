"""An HTTP server on the loopback address, for the tests' hubs."""

import http.server
import threading


class LoopbackServer(http.server.ThreadingHTTPServer):
    """Serves on a free port, from a thread, for as long as its `with` block."""

    def __init__(self, handler):
        super().__init__(("127.0.0.1", 0), handler)
        self.address = f"http://127.0.0.1:{self.server_port}"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
