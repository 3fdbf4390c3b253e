"""Train a network, export it as ONNX, and ask a server for its answers.

This needs the `onnx` and `serve` extras.
"""

import argparse
import http.client
import json
import re
import subprocess
import sys
from pathlib import Path

import sampan as sp
from sampan import nn, optim
from sampan.formats import onnx

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=500)
parser.add_argument("--out", type=Path, default="runs/product")
args = parser.parse_args()

sp.manual_seed(0)
batches = [(x, x.prod(1, keepdim=True)) for x in sp.rand(500, 64, 2)]  # to learn multiplying
model = nn.Sequential(nn.Linear(2, 32), nn.ReLU(), nn.Linear(32, 1))
optimizer = optim.Adam(model.parameters(), lr=1e-2)
sp.Trainer(model, optimizer, nn.MSELoss()).fit(batches, steps=args.steps)

args.out.mkdir(parents=True, exist_ok=True)
onnx.export(model, sp.zeros(1, 2), args.out / "model.onnx")

sampan = [sys.executable, "-m", "sampan"]
subprocess.run([*sampan, "import", args.out / "model.onnx", "--out", args.out], check=True)

serve = [*sampan, "serve", args.out, "--port", "0"]  # any free port
with subprocess.Popen(serve, stderr=subprocess.PIPE, text=True) as server:
    try:
        for line in server.stderr:
            if address := re.search(r"http://([\d.]+:\d+)", line):
                break
            print(line, end="", file=sys.stderr)
        else:
            sys.exit("the server did not start")
        inputs = [[0.5, 0.5], [0.9, 0.1]]
        connection = http.client.HTTPConnection(address[1], timeout=60)
        connection.request("POST", "/predict", json.dumps({"inputs": inputs}))
        print("here:  ", model(sp.tensor(inputs)).tolist())
        print("served:", connection.getresponse().read().decode())
        connection.close()
    finally:
        server.terminate()
