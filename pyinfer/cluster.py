"""Generation, scoring and serving on Ray. It needs the `ray` extra, and uses whatever cluster `ray.init` has joined.

Each worker loads the model itself, so a path must exist on every node.
"""

import os
from typing import Any

import numpy as np

from .errors import InputError
from .generation.options import Settings
from .model import load

BATCH_ROWS = 64


class _Worker:
    def __init__(self, source: str, loading: dict[str, Any]) -> None:
        self.model = load(source, **loading)


class _Generator(_Worker):
    def __call__(self, rows: dict[str, Any], column: str, max_tokens: int, options: dict[str, Any]) -> dict[str, Any]:
        # Every row has the same seed, so that no result depends on how Ray has cut the rows up.
        settings = Settings.of(max_tokens, options)
        outputs = self.model._finish([self.model._job(prompt, settings) for prompt in rows[column]])
        return rows | {"text": [out.text for out in outputs], "stop_reason": [out.stop_reason for out in outputs]}


class _Scorer(_Worker):
    def __call__(self, rows: dict[str, Any], prompts: str, continuations: str) -> dict[str, Any]:
        scores = list(map(self.model.score, rows[prompts], rows[continuations], strict=True))
        return rows | {
            "logprob": np.array([row.sum(dtype=np.float64) for row in scores]),
            "scored_tokens": list(map(len, scores)),
        }


def _map(
    dataset: Any,
    worker: type[_Worker],
    source: Any,
    workers: int,
    threads: int,
    gpus: float,
    loading: Any,
    *arguments: Any,
) -> Any:
    from ray.data import ActorPoolStrategy

    return dataset.map_batches(
        worker,
        fn_constructor_args=(os.fspath(source), {"threads": threads, **(loading or {})}),
        fn_args=arguments,
        batch_size=BATCH_ROWS,
        compute=ActorPoolStrategy(size=workers),
        num_cpus=threads,
        num_gpus=gpus,
    )


def generate(
    dataset: Any,
    source: str | os.PathLike[str],
    max_tokens: int = Settings.max_tokens,
    *,
    column: str = "prompt",
    workers: int = 1,
    threads: int = 1,
    gpus: float = 0,
    loading: dict[str, Any] | None = None,
    **options: Any,
) -> Any:
    """A Ray Dataset with each row's `text` and `stop_reason` added, as `Model.generate` gives them for `column`.

    Each of the `workers` takes that many `threads` and `gpus`. `loading` has further arguments for `pyinfer.load`.
    """
    Settings.of(max_tokens, options)  # refuses bad values here, not on the workers
    return _map(dataset, _Generator, source, workers, threads, gpus, loading, column, max_tokens, options)


def score(
    dataset: Any,
    source: str | os.PathLike[str],
    *,
    columns: tuple[str, str] = ("prompt", "continuation"),
    workers: int = 1,
    threads: int = 1,
    gpus: float = 0,
    loading: dict[str, Any] | None = None,
) -> Any:
    """Like `generate`, adding the `logprob` of each row's continuation, and its `scored_tokens`."""
    return _map(dataset, _Scorer, source, workers, threads, gpus, loading, *columns)


def application(
    source: str | os.PathLike[str],
    api_key: str,
    *,
    replicas: int = 1,
    threads: int = 1,
    gpus: float = 0,
    loading: dict[str, Any] | None = None,
) -> Any:
    """The server, for `ray.serve.run`. Ray decides where it listens, so it always needs a key."""
    from ray import serve

    if not api_key:
        raise InputError("serving on Ray needs an API key")

    def build() -> Any:
        from .server.app import create_app

        return create_app(load(source, **{"threads": threads, **(loading or {})}), api_key=api_key, on_loopback=False)

    resources = {"num_cpus": threads, "num_gpus": gpus}
    replica = serve.ingress(build)(type("Server", (), {}))
    return serve.deployment(
        replica, num_replicas=replicas, ray_actor_options=resources, max_ongoing_requests=256
    ).bind()
