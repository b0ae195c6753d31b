"""A Ray cluster of two nodes on loopback."""

import json
import os
import socket
import urllib.request

import psutil
import pytest
from helpers import examples

import pyinfer
from pyinfer import cluster

pytestmark = pytest.mark.slow


@pytest.fixture
def ray(oracle, monkeypatch):
    # Ray then keeps to loopback. Its dashboard's process would ask cloud providers' metadata addresses where it is.
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    ray = oracle("ray")
    from ray.cluster_utils import Cluster

    monkeypatch.setattr(ray._private.node.Node, "start_api_server", lambda *arguments, **options: None)
    nodes = Cluster()
    for _ in range(2):
        nodes.add_node(num_cpus=2, num_gpus=0, object_store_memory=200 << 20, node_ip_address="127.0.0.1")
    ray.init(nodes.address, _node_ip_address="127.0.0.1", log_to_driver=False)
    yield ray
    ray.shutdown()
    nodes.shutdown()


def test_jobs_survive_a_killed_worker_and_replicas_serve(ray, forged):
    rows = [
        {"id": number, "prompt": f"w{number % 100} w{number // 100}", "continuation": " w5 w6"}
        for number in range(1024)
    ]
    model, results, killed = pyinfer.load(forged(), "cpu"), [], []
    dataset = ray.data.from_items(rows, override_num_blocks=16)
    for row in cluster.generate(dataset, forged(), 60, workers=2, seed=4).iter_rows():
        results.append((row["id"], row["text"]))
        if not killed:
            own = psutil.Process().children(recursive=True)
            killed.append(next(process for process in own if "_Generator" in " ".join(process.cmdline())))
            killed[0].kill()
    assert sorted(results) == [(row["id"], model.generate(row["prompt"], 60, seed=4).text) for row in rows]

    for row in cluster.score(dataset.limit(5), forged()).take_all():
        assert row["logprob"] == pytest.approx(model.score(row["prompt"], row["continuation"]).sum())

    exec(examples("docs/server.md", "python")[1].replace("model.gguf", os.fspath(forged())), {})

    from ray import serve

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    serve.start(http_options={"host": "127.0.0.1", "port": port}, proxy_location="HeadOnly")
    serve.run(cluster.application(os.fspath(forged()), "secret", replicas=2))
    body = json.dumps({"prompt": "w1", "n_predict": 9, "seed": 4}).encode()
    request = urllib.request.Request(f"http://127.0.0.1:{port}/completion", body, {"Authorization": "Bearer secret"})
    with urllib.request.urlopen(request, timeout=60) as response:
        assert json.load(response)["content"] == model.generate("w1", 9, seed=4).text
    serve.shutdown()
