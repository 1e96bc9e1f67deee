"""A plan as one file that processes map into memory and share.

The file is `MAGIC`, then three little-endian numbers (u32 format, u32 CRC-32 of the header, u64
size of the header), a JSON header, and from the next multiple of 4,096 the arrays, each at a
multiple of 64. The header holds the plan's fields, and a CRC-32 for each MiB of the arrays.
"""

import dataclasses
import json
import mmap
import os
import struct
import tempfile
import threading
import uuid
import weakref
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from agnoload.planning.inputs.items import Ledger, Stock
from agnoload.planning.ordering.row_streams import Layout
from agnoload.planning.ordering.shape_groups import Budget, Groups
from agnoload.planning.ordering.timeline import Change, Cut
from agnoload.planning.plan import Plan
from agnoload.planning.recipe import Recipe, Run, Sources
from agnoload.planning.state import ORDERING

MAGIC = b"AGNOPLAN"
FORMAT = 1

_PREFIX = struct.Struct("<8sIIQ")
_BLOCK = 1 << 20
_SAMPLED_BLOCKS = 16
# A plan smaller than this is quicker to copy than to share.
_SHARE_FROM = 1 << 20
# The only types that a file can name. Their fields are part of the format.
_RECORDS = {kind.__name__: kind for kind in (Recipe, Layout, Stock, Groups, Run, Sources, Ledger)}
_DTYPES = ("<i8", "<u4", "|b1")


def save_plan(plan: Plan, path: str | os.PathLike[str]) -> None:
    target = Path(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{target.name}.{uuid.uuid4().hex}.partial")
    try:
        with draft.open("wb") as file:
            _write(plan, file)
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        error.add_note(f"The plan was not saved, and {target} is as it was.")
        raise
    finally:
        draft.unlink(missing_ok=True)


def _write(plan: Plan, file: IO[bytes]) -> None:
    arrays: list[NDArray[Any]] = []
    header = {
        "ordering": ORDERING,
        "recipe": _encode(plan._recipe, arrays),
        "changes": plan._changes,
        "cuts": [(step, budget.tokens, budget.row_multiple) for step, budget in plan._cuts],
        "checksums": _checksums(arrays),
        "size": sum(map(_padded_size, arrays)),
    }
    text = json.dumps(header).encode()
    file.write(_PREFIX.pack(MAGIC, FORMAT, zlib.crc32(text), len(text)) + text)
    file.write(bytes(-file.tell() % 4096))
    for piece in _pieces(arrays):
        file.write(piece)
    file.flush()


def _padded_size(array: NDArray[Any]) -> int:
    return -(-array.nbytes // 64) * 64


def _pieces(arrays: list[NDArray[Any]]) -> Iterator[memoryview]:
    for array in arrays:
        yield array.reshape(-1).view(np.uint8).data
        yield memoryview(bytes(_padded_size(array) - array.nbytes))


def _checksums(arrays: list[NDArray[Any]]) -> list[int]:
    sums, room = [], 0
    for piece in _pieces(arrays):
        while len(piece):
            if not room:
                sums.append(0)
                room = _BLOCK
            taken, piece = piece[:room], piece[room:]
            sums[-1], room = zlib.crc32(taken, sums[-1]), room - len(taken)
    return sums


def _encode(value: Any, arrays: list[NDArray[Any]]) -> Any:
    if isinstance(value, np.ndarray):
        offset = sum(map(_padded_size, arrays))
        arrays.append(np.ascontiguousarray(value, value.dtype.newbyteorder("<")))
        return {"array": arrays[-1].dtype.str, "shape": value.shape, "offset": offset}
    if dataclasses.is_dataclass(value):
        fields = {
            f.name: _encode(getattr(value, f.name), arrays) for f in dataclasses.fields(value)
        }
        return {"record": type(value).__name__, "fields": fields}
    return {"value": value}


def _decode(node: Any, data: memoryview) -> Any:
    if "array" in node:
        dtype = np.dtype(_DTYPES[_DTYPES.index(node["array"])])
        return np.ndarray(node["shape"], dtype, data, node["offset"])
    if "record" in node:
        fields = {name: _decode(child, data) for name, child in node["fields"].items()}
        return _RECORDS[node["record"]](**fields)
    return _tuples(node["value"])


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value


def load_plan(path: str | os.PathLike[str], *, verify: bool = False) -> Plan:
    # Not resolved: that would follow a link under /proc to the name of a deleted file.
    path = os.path.abspath(path)
    header, data = _open(path)
    try:
        blocks = len(header["checksums"])
        stride = 1 if verify else -(-blocks // _SAMPLED_BLOCKS)
        if header["size"] != len(data) or blocks != -(-len(data) // _BLOCK):
            raise ValueError(f"it has {len(data):,} bytes of arrays, not {header['size']:,}")
        for block in {*range(0, blocks, stride), blocks - 1}:
            if zlib.crc32(data[block * _BLOCK :][:_BLOCK]) != header["checksums"][block]:
                raise ValueError(f"MiB {block} of its arrays fails its checksum")
        changes = [Change(*change) for change in _tuples(header["changes"])]
        cuts = [(step, Budget(*budget)) for step, *budget in _tuples(header["cuts"])]
        return Plan(_decode(header["recipe"], data), changes, cuts, path)
    except (KeyError, IndexError, TypeError, ValueError, AttributeError) as error:
        raise _damaged(path, str(error)) from error


def _open(path: str) -> tuple[dict[str, Any], memoryview]:
    with open(path, "rb") as file:
        prefix = file.read(_PREFIX.size)
        if len(prefix) < _PREFIX.size or not prefix.startswith(MAGIC):
            raise ValueError(f"{path} is not a saved plan. Pass a file that plan.save wrote.")
        content = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    _, version, checksum, size = _PREFIX.unpack(prefix)
    if version != FORMAT:
        raise ValueError(
            f"{path} has format version {version}, but this release of agnoload reads {FORMAT}. "
            "Upgrade agnoload."
        )
    text = content[_PREFIX.size : _PREFIX.size + size]
    if len(text) != size or zlib.crc32(text) != checksum:
        raise _damaged(path, "its header fails its checksum")
    header = json.loads(bytes(text))
    if header.get("ordering") != ORDERING:
        raise ValueError(
            f"{path} has ordering version {header.get('ordering')}, but this release of agnoload "
            f"knows {ORDERING}. Upgrade agnoload."
        )
    return header, content[-(-(_PREFIX.size + size) // 4096) * 4096 :]


def _damaged(path: str, reason: str) -> ValueError:
    return ValueError(
        f"The saved plan {path} is damaged: {reason}. Build it again: the same lengths and options "
        "give the same plan."
    )


def by_path(plan: Plan, path: str) -> tuple[Callable[..., Plan], tuple[Any, ...]]:
    """How a plan that has a file pickles."""
    return _reopen, (path, plan._changes, plan._cuts, plan.fingerprint, len(plan))


def _reopen(path: str, changes: list[Change], cuts: list[Cut], fingerprint: str, size: int) -> Plan:
    problem = (
        f"This plan was pickled as the path {path}, which no longer holds it. To use batches on "
        "another machine, or after their process has ended, save the plan where all can read it "
        "and build them from Plan.load(path)."
    )
    try:
        plan = Plan(load_plan(path)._recipe, changes, cuts, path)
    except (OSError, ValueError) as error:
        raise ValueError(problem) from error
    if (plan.fingerprint, len(plan)) != (fingerprint, size):
        raise ValueError(problem)
    return plan


_shared: weakref.WeakKeyDictionary[Recipe, tuple[IO[bytes], str]] = weakref.WeakKeyDictionary()
_sharing = threading.Lock()


def shareable(plan: Plan) -> Plan:
    """The plan in a form that is cheap to send to workers: a large one goes to a temporary file,
    once, which lasts as long as the plan.
    """
    layout = plan._recipe.layout
    size = layout.stock.size.nbytes * 5 + (0 if layout.order is None else layout.order.nbytes)
    if plan._path is not None or size < _SHARE_FROM:
        return plan
    with _sharing:
        if plan._recipe not in _shared:
            file, path = _temporary_file()
            weakref.finalize(plan._recipe, file.close)
            _write(plan, file)
            _shared[plan._recipe] = file, path
        return Plan(plan._recipe, plan._changes, plan._cuts, _shared[plan._recipe][1])


def _temporary_file() -> tuple[IO[bytes], str]:
    """On Linux the file has no name, so even a killed job leaves nothing behind."""
    descriptors = f"/proc/{os.getpid()}/fd"
    if os.path.isdir(descriptors):
        unnamed = tempfile.TemporaryFile()  # noqa: SIM115 (closed along with the plan)
        return unnamed, f"{descriptors}/{unnamed.fileno()}"
    named = tempfile.NamedTemporaryFile(prefix="agnoload-")  # noqa: SIM115
    return named, named.name
