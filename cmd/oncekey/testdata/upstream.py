"""A service that isn't Go. It prints a line for each order, and hangs on a first attempt at /slow."""
import http.server
import itertools
import time

orders = itertools.count(1)


class Orders(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"] or 0))
        order, key = next(orders), self.headers["Idempotency-Key"]
        print("order", order, key, "attempt", self.headers["Idempotency-Attempt"], flush=True)
        if key not in seen and self.path == "/slow":
            seen.add(key)
            time.sleep(3600)
        body = b'{"order":%d}' % order
        self.send_response(201)
        self.send_header("Content-Length", len(body))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


seen = set()
server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Orders)
print("port", server.server_port, flush=True)
server.serve_forever()
