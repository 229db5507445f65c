"""What both Flower processes share: bytes as a message's content, and the claim on a task."""

import time

from flwr.app import Array, ArrayRecord, Message, RecordDict
from flwr.proto.runtime_pb2 import AcquireTaskRequest
from flwr.supercore.constant import TaskType
from flwr.supercore.interceptors import RuntimeVersionHttpInterceptor
from flwr.supercore.retry import make_simple_http_retry_invoker
from flwr.supercore.runtime import RuntimeHttpClient

POLL_SECONDS = 0.5


def wrap(payload: bytes) -> RecordDict:
    """Flower sends an array in chunks, where other records would go whole."""
    array = Array(dtype="uint8", shape=(len(payload),), stype="bytes", data=payload)
    return RecordDict({"fedglad": ArrayRecord({"payload": array})})


def unwrap(message: Message) -> bytes:
    """Empty unless the message was wrapped."""
    record = message.content.array_records.get("fedglad") if message.has_content() else None
    return record["payload"].data if record is not None and "payload" in record else b""


def next_task(address: str, certificates: bytes | None, kind: TaskType) -> str:
    """Wait for a task of this one kind, and return its token. Flower's SuperExec would take any kind."""
    interceptors = [RuntimeVersionHttpInterceptor(component_name="SuperExec")]
    with RuntimeHttpClient.from_server_address(
        address,
        certificates is None,
        certificates,
        interceptors,
        retry_invoker=make_simple_http_retry_invoker(),
    ) as runtime:
        while not (token := runtime.AcquireTask(AcquireTaskRequest(supported_task_types=[kind])).token):
            time.sleep(POLL_SECONDS)
    return token
