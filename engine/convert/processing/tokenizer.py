"""Fits a tokenizer.json to a model: which input takes what, whether the vocabulary fits, and how long text may be."""

from __future__ import annotations

import re
import time
from bisect import bisect_left
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import orjson

from engine.convert.processing.trial import Trial, Values, json_object, misfit, refused
from engine.errors import Code, GraphferryError, summarise
from engine.processing.plan import Role, TextPlan
from engine.tensors.compare import agree
from engine.tensors.dtypes import Array

SMALLER_VOCABULARY = "tokenizer_smaller"
_EXPECTED = "a tokenizer.json file, as AutoTokenizer.from_pretrained(FOLDER).save_pretrained(FOLDER) writes"
_ROLES: dict[Role, str] = {
    "ids": r"(input_|input_word_|token_)?ids|(input_)?tokens",
    "mask": r"(attention_|attn_|input_)?masks?",
    "types": r"(token_|input_)?type_ids|token_types|segment_ids|segments",
    "positions": r"position_ids|positions",
}
_TYPES_TABLE = "token_type_embeddings"
"""What transformers calls the weight."""
_SAMPLE = "The quick brown fox jumps over the lazy dog, and runs home."
_SAMPLE_LENGTHS = (11, 32, 4, 2)
_TABLE_SIZES, _LENGTH_SEARCH_SECONDS = range(512, 8200), 10


class TokenizerFile:
    def __init__(self, content: bytes) -> None:
        from engine.processing.text import load_tokenizer  # noqa: PLC0415 - few conversions need the library

        fields = json_object("tokenizer", content, _EXPECTED)
        if not isinstance(fields.get("model"), dict):
            raise refused("tokenizer", f"must be {_EXPECTED}, but has no 'model'. It may be another of those files.")
        if fields["model"].get("dropout"):
            raise refused("tokenizer", "has a 'dropout', which splits text at random. Set it to null.")
        try:
            self.content = orjson.dumps(fields)
            """As plain UTF-8, which is all that the library reads."""
            self._tokenizer = load_tokenizer(self.content)
            self._largest_id: int = max(self._tokenizer.get_vocab().values())
        except Exception as error:  # the library has no class of its own
            raise refused("tokenizer", f"must be {_EXPECTED}, but cannot be read: {summarise(error, 200)}.") from None
        self._padding: dict[str, Any] = fields.get("padding") or {}
        self._truncation: dict[str, Any] = fields.get("truncation") or {}
        self.warnings: list[dict[str, str]] = []

    def sample_ids(self, length: int) -> Array:
        """The ids of a sentence, cut or repeated. Its special tokens stay at the ends, where models look for them."""
        try:
            ids = self._tokenizer.encode(_SAMPLE).ids or [0]
        except Exception:  # a vocabulary with no unknown token, such as one of amino acids
            ids = [0, self._largest_id // 2, 0]
        return np.array([ids[0], *np.resize(ids[1:-1] or ids, max(length - 2, 0)), ids[-1]][:length], np.int64)

    def fit(self, trial: Trial, max_tokens: int | None, description: Mapping[str, Any]) -> tuple[TextPlan, Values, int]:
        """The plan, the model's outputs for a sample, and the length of that sample with any padding."""
        plan = self._with_padding(TextPlan(roles_of((spec.name, spec.optional) for spec in trial.inputs)), trial)
        self._check_positions(plan)
        lengths = (
            [min(length, max(plan.fixed_length - 1, 1)) for length in _SAMPLE_LENGTHS] if plan.fixed_length else []
        )
        plan = replace(plan, inverts_mask=self._is_mask_inverted(trial, plan))
        results = ((length, _run(trial, plan, self.sample_ids(length))) for length in lengths or _SAMPLE_LENGTHS)
        length, outputs = next(((n, result) for n, result in results if isinstance(result, dict)), (0, None))
        if outputs is None:
            raise self._failure(trial, plan, (lengths or _SAMPLE_LENGTHS)[0])
        if "mask" in plan.roles.values() and _has_nan(outputs):
            raise misfit("tokenizer", "makes the model give NaN for a sentence. Its mask must be 1 for real tokens.")
        self._check_vocabulary(trial, plan, length)
        if plan.fixed_length and self._padding.get("strategy") != {"Fixed": plan.fixed_length}:
            self._check_padding(trial, plan, length, outputs)
        limit = plan.fixed_length or self._longest(trial, plan, length, _longest_table(description))
        if max_tokens and limit and max_tokens > limit:
            raise misfit("max_tokens", f"is {max_tokens}, but the model takes at most {limit}.")
        limit = max_tokens or limit or self._truncation.get("max_length")
        plan = replace(plan, max_tokens=limit, truncates_left=self._truncation.get("direction") == "Left")
        has_types = any(_TYPES_TABLE in weight["name"] for weight in description["graph"]["initializers"])
        plan = replace(plan, lacks_types=has_types and "types" not in plan.roles.values())
        return plan, outputs, plan.fixed_length or length

    def _check_positions(self, plan: TextPlan) -> None:
        """RoBERTa, XLM-R and MPNet count positions from 2. Other models share their tokenizers, and count from 0."""
        name = next((name for name, role in plan.roles.items() if role == "positions"), None)
        if name and self._tokenizer.token_to_id("<pad>") == 1 and self._tokenizer.num_special_tokens_to_add(False) > 1:
            raise misfit(
                "tokenizer",
                f"cannot tell what to give the input {name!r}: models with such a tokenizer may count positions "
                "from 2, as RoBERTa does, or from 0. Export the model without that input.",
            )

    def _is_mask_inverted(self, trial: Trial, plan: TextPlan) -> bool:
        """Whether the model ignores two tokens of padding if their mask is 1, and does not if it is 0."""
        name = next((name for name, role in plan.roles.items() if role == "mask"), None)
        if not name or (length := plan.fixed_length or _SAMPLE_LENGTHS[0]) < 4:
            return False
        ids, positions = self.sample_ids(length), np.arange(length)

        def depends_on(position: int, mask: Array, rows: Array | slice) -> bool:
            """Whether the token there changes an output. Of an output for each token, only these `rows` count."""
            results = []
            for token in (self._largest_id // 2, self._largest_id // 2 + 1):
                feed = plan.feed(trial.inputs, np.where(positions == position, token, ids), np.zeros_like(ids))
                feed[name][0] = mask
                if isinstance(outputs := _outputs(trial, feed), str):
                    return False
                arrays = (value for value in outputs.values() if isinstance(value, np.ndarray))
                results.append([x[:, rows] if x.ndim > 2 and x.shape[1] == length else x for x in arrays])
            return any(first.tobytes() != second.tobytes() for first, second in zip(*results, strict=False))

        def works(mask: Array) -> bool:
            last_real, padding = length - 3, length - 2
            return depends_on(last_real, mask, slice(None)) and not depends_on(padding, mask, positions != padding)

        return not works(positions < length - 2) and works(positions >= length - 2)

    def _with_padding(self, plan: TextPlan, trial: Trial) -> TextPlan:
        specs = [spec for spec in trial.inputs if spec.name in plan.roles]
        for spec in specs:
            shape = (None, None) if spec.shape is None else spec.shape
            if spec.kind != "tensor" or spec.dtype == "string" or len(shape) != 2 or _fixed(shape[0]) not in (None, 1):
                raise misfit("tokenizer", f"gives token ids as [batch, tokens], but the model takes {trial.takes}.")
            if plan.roles[spec.name] == "ids" and not _holds(spec.dtype, self._largest_id):
                raise misfit("tokenizer", f"gives whole numbers up to {self._largest_id}, but the model takes {spec}.")
        if not (length := next(filter(None, (spec.shape and _fixed(spec.shape[1]) for spec in specs)), None)):
            return plan
        named = (self._tokenizer.token_to_id(token) for token in ("[PAD]", "<pad>"))
        pad_id = self._padding.get("pad_id", next((each for each in named if each is not None), 0))
        is_left = self._padding.get("direction") == "Left" and self._padding.get("strategy") == {"Fixed": length}
        return replace(plan, fixed_length=int(length), pad_id=pad_id, pads_left=is_left)

    def _failure(self, trial: Trial, plan: TextPlan, length: int) -> GraphferryError:
        if isinstance(_run(trial, plan, np.zeros(length, np.int64)), dict):
            return self._too_many_ids(trial, plan, length)
        cause = _run(trial, plan, self.sample_ids(length))
        return misfit("tokenizer", f"does not fit the model, which fails on a sentence of {length} tokens. {cause}")

    def _too_many_ids(self, trial: Trial, plan: TextPlan, length: int) -> GraphferryError:
        ids = range(self._largest_id + 1)
        known = bisect_left(ids, True, key=lambda id_: isinstance(_run(trial, plan, np.full(length, id_)), str))
        fault = f"has a vocabulary of {len(ids)} tokens, but the model has one of {known}. Send the model's own."
        return misfit("tokenizer", fault)

    def _check_vocabulary(self, trial: Trial, plan: TextPlan, length: int) -> None:
        def takes(token: int) -> bool:
            ids = self.sample_ids(length)
            ids[(length - 1) // 2] = token
            return isinstance(_run(trial, plan, ids), dict)

        if not takes(self._largest_id):
            raise self._too_many_ids(trial, plan, length)
        # Models often have a few spare rows, to round their size up. One that takes any id has no table.
        if takes(int(self._largest_id * 1.03) + 256) and not takes(2**31 - 1):
            detail = (
                f"The model knows many more tokens than the {self._largest_id + 1} of its tokenizer. "
                "Check that this is the tokenizer that it was trained with."
            )
            self.warnings.append({"code": SMALLER_VOCABULARY, "detail": detail})

    def _check_padding(self, trial: Trial, plan: TextPlan, length: int, outputs: Values) -> None:
        """The answers for the real tokens must be the same whichever token pads them."""
        other_id = max(self._largest_id // 2, 1) if plan.pad_id != max(self._largest_id // 2, 1) else 0
        others = _run(trial, replace(plan, pad_id=other_id), self.sample_ids(length))

        def real(value: Any) -> Any:
            return value[:, :length] if value.shape[1:2] == (plan.fixed_length,) else value

        arrays = [name for name, value in outputs.items() if isinstance(value, np.ndarray)]
        if isinstance(others, str) or not all(agree(real(others[name]), real(outputs[name])) for name in arrays):
            raise misfit(
                "tokenizer",
                f"would have to pad text, since the model takes exactly {plan.fixed_length} tokens, and padding "
                "changes this model's answers. Export it with a free length or an attention_mask or, if it was trained "
                f"on padded text, save the tokenizer after enable_padding(length={plan.fixed_length}).",
            )

    def _longest(self, trial: Trial, plan: TextPlan, taken: int, table_size: int) -> int | None:
        """The most tokens that the model runs on, or None if it took all that were tried.

        Limits are mostly powers of two, so each try is one past the next of those, and the power itself is tried first.
        """

        def fails(length: int) -> bool:
            return isinstance(_run(trial, plan, self.sample_ids(length)), str)

        deadline = time.process_time() + _LENGTH_SEARCH_SECONDS
        while taken <= table_size and time.process_time() < deadline:
            power = min(1 << taken.bit_length(), table_size)
            if fails(power + 1):
                return power if not fails(power) else taken + bisect_left(range(taken + 1, power), True, key=fails)
            taken = power + 1
        return None


def _longest_table(description: Mapping[str, Any]) -> int:
    """The most positions that one of the model's weights or constraints may be for. Longer text is costly to try."""
    sizes = [axis for weight in description["graph"]["initializers"] for axis in weight["shape"] or ()]
    sizes += [int(number) for text in description["constraints"] for number in re.findall(r"\b[0-9]{1,9}\b", text)]
    return int(max((size for size in sizes if size in _TABLE_SIZES), default=_TABLE_SIZES[0]))


def roles_of(inputs: Iterable[tuple[str, bool]]) -> dict[str, Role]:
    """Takes each input's name, and whether it is optional. The first is the ids, unless its name says otherwise."""
    roles: dict[str, Role] = {}
    unknown = []
    for name, is_optional in inputs:
        stem = re.sub(r"[.:]\d+$", "", name).rpartition(".")[2].lower()
        role = next((role for role, pattern in _ROLES.items() if re.fullmatch(pattern, stem)), None)
        if role and role not in roles.values():
            roles |= {} if role == "positions" and is_optional else {name: role}
        elif not is_optional:
            unknown.append(name)
    if unknown and "ids" not in roles.values():
        roles[unknown.pop(0)] = "ids"
    if unknown or "ids" not in roles.values():
        fault = f"cannot tell what to give the input {unknown[0]!r}" if unknown else "finds no input for its token ids"
        raise misfit(
            "tokenizer",
            f"{fault}. It fills input_ids, attention_mask, token_type_ids and position_ids: "
            "give the inputs those names with 'signature'.",
        )
    return roles


def _run(trial: Trial, plan: TextPlan, ids: Array) -> Values | str:
    return _outputs(trial, plan.feed(trial.inputs, ids, np.zeros_like(ids)))


def _outputs(trial: Trial, feed: Values) -> Values | str:
    """Or why the model refused the inputs."""
    try:
        return trial.run(feed)
    except GraphferryError as error:
        if error.code not in (Code.INVALID_INPUT, Code.MODEL_FAILED, Code.LIMIT_EXCEEDED):
            raise
        return error.detail


def _has_nan(outputs: Values) -> bool:
    return any(isinstance(x, np.ndarray) and x.dtype.kind == "f" and np.isnan(x).any() for x in outputs.values())


def _fixed(axis: Any) -> int | None:
    return axis if isinstance(axis, int) else None


def _holds(dtype: str, value: int) -> bool:
    return bool(re.fullmatch(r"u?int(8|16|32|64)", dtype)) and value <= np.iinfo(dtype).max
