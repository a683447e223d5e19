"""`scrape.py [LABEL]`: the gauges on the nodes' Prometheus ports, or those with this label."""

import json
import re
import sys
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
label = re.escape("".join(sys.argv[1:]))
print("RESULT", json.dumps(re.findall(rf"^(ray_raypower_\w+).*{label}", text, re.M)))
