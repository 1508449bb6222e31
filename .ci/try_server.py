"""Start the installed server with a model, fetch its page, and predict a clip of anger."""

import json
import subprocess
import sys
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

model, clip = sys.argv[1:]
command = [sys.executable, "-m", "emovote", "serve", "--model", model, "--port", "0"]
with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
    try:
        url, client = server.stdout.readline().split()[-1], build_opener(ProxyHandler({}))
        assert b"<html" in client.open(url).read()
        assert client.open(f"{url}static/page.js").read()
        assert json.load(client.open(f"{url}v1/predict", Path(clip).read_bytes()))[0]["label"] == "anger"
    finally:
        server.terminate()
