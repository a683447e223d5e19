"""`cut.py WATTS`: sets the cluster's budget from Python, and times that."""

import json
import sys
import time

import raypower

raypower.state()
began_s = time.monotonic()
budgets = raypower.set_budget("cluster", sys.argv[1])
print("RESULT", json.dumps({"budgets": budgets, "seconds": time.monotonic() - began_s}))
