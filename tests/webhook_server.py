"""A loopback HTTP server that records requests, to stand in for a webhook receiver or a proxy."""

import threading
import uuid
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from prefect.blocks.notifications import CustomWebhookNotificationBlock, SlackWebhook

from foldproof.deployments.local import connect_to_server

SECRET = "T0PSECRET"
# Slack's block passes its URL to Apprise, as those of Teams and PagerDuty do.
BLOCKS = {
    "slack-webhook": lambda receiver: SlackWebhook(url=f"json://{receiver.address}/{SECRET}"),
    "custom-webhook": lambda receiver: CustomWebhookNotificationBlock(
        name="on call", url=f"http://{receiver.address}/{SECRET}", json_data={"text": "{{body}}"}
    ),
}


class _Recorder(BaseHTTPRequestHandler):
    def record_request(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        self.server.received.append(f"{self.requestline}\n{self.headers}{body}")
        self.send_response(self.server.status)
        self.send_header("Content-Length", "0")
        self.end_headers()

    do_GET = do_POST = do_CONNECT = record_request

    def log_message(self, *_):
        """Suppress the access log. Tests read `received` instead."""


@contextmanager
def start_recording_server(status=200):
    """Run a server that responds with `status` and appends each request to its `received` list."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Recorder) as server:
        server.received, server.status, server.address = [], status, f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def configure_notifications(project, server, receiver, kind="slack-webhook"):
    """Configure `project` to notify `receiver` through a Prefect block of type `kind`."""
    name = uuid.uuid4().hex
    with connect_to_server(server):
        BLOCKS[kind](receiver).save(name)
    project.set(schedule={"notify": f"{kind}/{name}"})
