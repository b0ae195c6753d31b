"""Starts `pyinfer serve` on loopback, and calls it."""

import contextlib
import http.client
import json
import re
import socket
import subprocess
import sys
import time
from typing import NamedTuple

import openai
import psutil


class Server(NamedTuple):
    port: int
    process: psutil.Process

    def client(self, key="none"):
        return openai.OpenAI(base_url=f"http://127.0.0.1:{self.port}/v1", api_key=key, max_retries=0)

    def call(self, path, body=None, **headers):
        data = body if isinstance(body, bytes | None) else json.dumps(body)
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)) as connection:
            connection.request("GET" if body is None else "POST", path, data, headers)
            response = connection.getresponse()
            text = response.read().decode()
        return response.status, json.loads(text) if "json" in response.headers["content-type"] else text

    @contextlib.contextmanager
    def hanging_up(self, body):
        data = json.dumps(body).encode()
        with socket.create_connection(("127.0.0.1", self.port)) as connection:
            connection.sendall(
                b"POST /completion HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%s" % (len(data), data)
            )
            yield

    def metric(self, name):
        return float(re.search(rf"^pyinfer_{name} (.+)$", self.call("/metrics")[1], re.MULTILINE)[1])

    def await_jobs(self, count):
        deadline = time.monotonic() + 30
        while self.metric("running_jobs") + self.metric("waiting_jobs") != count:
            assert time.monotonic() < deadline
            time.sleep(0.01)


@contextlib.contextmanager
def serving(*arguments):
    words = [sys.executable, "-m", "pyinfer", "serve", *map(str, arguments), "--port", "0", "--device", "cpu"]
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield Server(int(process.stderr.readline().rpartition(":")[2]), psutil.Process(process.pid))
        finally:
            process.terminate()
        assert process.stderr.read() == ""
