"""A real server on a free port of loopback."""

import threading
from contextlib import closing, contextmanager

import httpx

import emovote
from emovote.inference.model import Model
from emovote.server.http_server import Server


def create_signed_in_client(page_url):
    """Return a client that has opened the printed link, and so holds any token as a cookie."""
    client = httpx.Client(base_url=page_url.partition("?")[0], trust_env=False, timeout=60)
    client.get(page_url)
    return closing(client)


@contextmanager
def run_server(model, source=None, **options):
    loaded = model if isinstance(model, Model) else emovote.load(model, jobs=1)
    server = Server(loaded, source, port=0, **options)
    thread = threading.Thread(target=server.run, daemon=True)
    thread.start()
    try:
        yield server
    finally:
        server.stop()
        thread.join(30)
    assert not thread.is_alive()
