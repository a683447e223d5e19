"""The names of raypower's gauges on the nodes' Prometheus ports."""

import json
import re
import urllib.request
from pathlib import Path

import ray

ray.init()
opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
token_file = Path.home() / ".ray/auth_token"
# The oldest Ray has no token authentication.
if token_file.exists():
    opener.addheaders = [("Authorization", f"Bearer {token_file.read_text().strip()}")]
urls = [f"http://127.0.0.1:{node['MetricsExportPort']}/metrics" for node in ray.nodes()]
text = "".join(opener.open(url).read().decode() for url in urls)
print("RESULT", json.dumps(re.findall(r"^ray_raypower_\w+", text, re.M)))
