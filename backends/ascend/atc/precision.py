"""From ATC's precision settings and their files to a `Precision`."""

from difflib import get_close_matches
from pathlib import Path
from typing import Literal

from pydantic import TypeAdapter, ValidationError

from npubench.backends.ascend.atc.errors import AtcError
from npubench.backends.ascend.options import AscendOptions
from npubench.models.graph import Graph
from npubench.quant.targets.ascend.operators import CANN_TYPES, CUBE, MIXED_BLACK_LIST
from npubench.quant.targets.ascend.precision import Precision

_MIX_LIST = TypeAdapter(
    dict[Literal["black-list", "white-list", "gray-list"], dict[Literal["to-add", "to-remove"], list[str]]]
)


def read_precision(options: AscendOptions, graph: Graph) -> Precision:
    white, black = CUBE, MIXED_BLACK_LIST
    if options.modify_mixlist:
        if options.precision_mode != "allow_mix_precision":
            raise AtcError("E10001", "--modify_mixlist needs --precision_mode=allow_mix_precision.")
        white, black = _mix_lists(options.modify_mixlist)
    return Precision(
        soc=options.soc,
        mode=options.precision_mode,
        overflow=options.overflow,
        keep=_kept_nodes(options.keep_dtype, graph) if options.keep_dtype else frozenset(),
        white_list=white,
        black_list=black,
        clip_weights=options.is_weight_clip,
    )


def _kept_nodes(path: Path, graph: Graph) -> frozenset[str]:
    names = [node.name for node in graph.nodes]
    kept = set()
    for line in filter(None, map(str.strip, _read(path, "keep_dtype").splitlines())):
        if line.startswith("OpType::"):
            op = line.removeprefix("OpType::").strip()
            matches = [node.name for node in graph.nodes if node.op in (op, CANN_TYPES.get(op))]
        else:
            matches = [line] if line in names else []
        if not matches:
            close = get_close_matches(line, [*names, *{f"OpType::{node.op}" for node in graph.nodes}], 1)
            hint = f"Did you mean {close[0]}?" if close else "Give one node name or OpType::Name a line."
            raise AtcError(
                "E10016",
                f"{line} in {path} matches no node that is left once constants and BatchNorms are "
                f"folded. {hint}",
            )
        kept.update(matches)
    return frozenset(kept)


def _mix_lists(path: Path) -> tuple[frozenset[str], frozenset[str]]:
    try:
        edits = _MIX_LIST.validate_json(_read(path, "modify_mixlist"))
    except ValidationError as error:
        problem = error.errors()[0]
        raise AtcError(
            "E10001", f"{path} is not a mix list: {problem['msg']} at {problem['loc']}."
        ) from error
    lists = {"white-list": CUBE, "black-list": MIXED_BLACK_LIST, "gray-list": frozenset[str]()}
    for name, edit in edits.items():
        added, removed = (
            {CANN_TYPES.get(op, op) for op in edit.get(key, ())} for key in ("to-add", "to-remove")
        )
        lists = {other: members - added for other, members in lists.items()}
        lists[name] = (lists[name] - removed) | added
    return lists["white-list"], lists["black-list"]


def _read(path: Path, flag: str) -> str:
    try:
        return path.read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise AtcError("E19001", f"Cannot read the --{flag} file {path} as UTF-8 text: {error}") from error
