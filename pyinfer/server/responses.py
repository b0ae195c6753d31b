"""What each endpoint says of a generation, whole or in chunks."""

import json
import secrets
import time
from collections.abc import Sequence
from typing import Any

from ..generation.job import Job, Output
from ..text.tokenizer import Tokenizer

type Json = dict[str, Any]
NOTHING = Output()


def _finish_reason(output: Output) -> str | None:
    reasons = {"eos": "tool_calls" if output.tool_calls else "stop", "stop": "stop", "": None}
    return reasons.get(output.stop_reason, "length")


class Completion:
    """/v1/completions. `before` is what the client already has of a choice."""

    whole_kind = chunk_kind = "text_completion"
    ends_with_done = True

    def __init__(self, tokenizer: Tokenizer, model_name: str, jobs: Sequence[Job]) -> None:
        self._tokenizer, self._jobs = tokenizer, jobs
        self._head = {"id": f"cmpl-{secrets.token_hex(12)}", "created": int(time.time()), "model": model_name}

    def _token(self, token: int, logprob: float) -> Json:
        spelled = self._tokenizer.to_bytes(token, special=True)
        return {"id": token, "token": spelled.decode(errors="replace"), "bytes": list(spelled), "logprob": logprob}

    def _logprobs(self, output: Output, before: Output) -> list[Json] | None:
        if output.logprobs is None:
            return None

        def tops(row: int) -> list[Json]:
            if output.top_tokens is None or output.top_logprobs is None:
                return []
            return list(
                map(self._token, output.top_tokens[row].tolist(), output.top_logprobs[row].tolist(), strict=True)
            )

        return [
            self._token(int(output.tokens[row]), float(output.logprobs[row])) | {"top_logprobs": tops(row)}
            for row in range(len(before.tokens), len(output.tokens))
        ]

    def _choice(self, output: Output, before: Output, is_chunk: bool) -> Json:
        rows, at, logprobs = self._logprobs(output, before), len(before.text), None
        if rows is not None:
            logprobs = {
                "tokens": [row["token"] for row in rows],
                "token_logprobs": [row["logprob"] for row in rows],
                "top_logprobs": [{top["token"]: top["logprob"] for top in row["top_logprobs"][::-1]} for row in rows],
                "text_offset": [(at := at + len(row["token"])) - len(row["token"]) for row in rows],
            }
        return {"text": output.text[len(before.text) :], "logprobs": logprobs}

    def _usage(self, outputs: Sequence[Output]) -> Json:
        firsts = {
            job.prompt.tobytes(): (job, output) for job, output in zip(self._jobs[::-1], outputs[::-1], strict=True)
        }.values()
        prompt, new = sum(len(job.prompt) for job, _ in firsts), sum(len(output.tokens) for output in outputs)
        details = {"cached_tokens": sum(output.cached_tokens for _, output in firsts)}
        return {
            "prompt_tokens": prompt,
            "completion_tokens": new,
            "total_tokens": prompt + new,
            "prompt_tokens_details": details,
        }

    def chunk(self, index: int, output: Output, before: Output) -> Json:
        choice = self._choice(output, before, True) | {"index": index, "finish_reason": _finish_reason(output)}
        return self._head | {"object": self.chunk_kind, "choices": [choice]}

    def usage_chunk(self, outputs: Sequence[Output]) -> Json:
        return self._head | {"object": self.chunk_kind, "choices": [], "usage": self._usage(outputs)}

    def whole(self, outputs: Sequence[Output]) -> Any:
        choices = [
            self._choice(output, NOTHING, False) | {"index": index, "finish_reason": _finish_reason(output)}
            for index, output in enumerate(outputs)
        ]
        return self._head | {"object": self.whole_kind, "choices": choices, "usage": self._usage(outputs)}


class ChatCompletion(Completion):
    """/v1/chat/completions. Tool calls come with the last chunk."""

    whole_kind, chunk_kind = "chat.completion", "chat.completion.chunk"

    def _choice(self, output: Output, before: Output, is_chunk: bool) -> Json:
        message: Json = {"role": "assistant"} if before is NOTHING else {}
        message["content"] = output.text[len(before.text) :]
        if reasoning := output.reasoning[len(before.reasoning) :]:
            message["reasoning_content"] = reasoning
        if output.stop_reason and output.tool_calls:
            message["content"] = message["content"] or None
            message["tool_calls"] = [
                {
                    "id": call.id,
                    "type": "function",
                    "function": {"name": call.name, "arguments": json.dumps(call.arguments)},
                }
                | ({"index": index} if is_chunk else {})
                for index, call in enumerate(output.tool_calls)
            ]
        rows = self._logprobs(output, before)
        return {"delta" if is_chunk else "message": message, "logprobs": None if rows is None else {"content": rows}}


class LlamaCompletion(Completion):
    """llama-server's /completion."""

    ends_with_done = False

    def chunk(self, index: int, output: Output, before: Output) -> Json:
        said = {
            "index": index,
            "content": output.text[len(before.text) :],
            "tokens": output.tokens[len(before.tokens) :].tolist(),
        }
        said |= {
            "stop": bool(output.stop_reason),
            "tokens_predicted": len(output.tokens),
            "tokens_evaluated": len(self._jobs[index].prompt),
        }
        if (rows := self._logprobs(output, before)) is not None:
            said["completion_probabilities"] = rows
        if output.stop_reason:
            stop_type = {"eos": "eos", "stop": "word"}.get(output.stop_reason, "limit")
            said |= {"stop_type": stop_type, "model": self._head["model"], "tokens_cached": output.cached_tokens}
        return said

    def whole(self, outputs: Sequence[Output]) -> Any:
        results = [self.chunk(index, output, NOTHING) for index, output in enumerate(outputs)]
        return results if results[1:] else results[0]
