"""One call's arguments on their way out, as the text of a JSON object."""

import json
from json.encoder import encode_basestring

from pydantic_core import from_json

from tokenway.parsers.drift.doubts import ReadValues, keys_in
from tokenway.parsers.drift.nesting import UNNAMED, WRAPPERS, refitted
from tokenway.parsers.output import Output
from tokenway.parsers.places import Place


class Arguments:
    """They stream while the schema declares their keys. The rest may have to move, so it is held.

    What was sent cannot be taken back, so a call that may have lost an argument is never closed.
    """

    def __init__(self, out: Output, name: str, place: Place) -> None:
        self.place = place
        self.declared = place.declared
        self.keys: set[str] = set()
        self.values = ReadValues()
        self.ending: str | None = None
        """The closing brace, once it has been read. More arguments may yet come before it."""
        self.is_repaired = False
        self.is_broken = False
        self._out, self._name = out, name
        self._sent_keys: set[str] = set()
        self._held: list[str] | None = None
        self._is_blank = True
        self._repeats_a_key = False
        self._stray: list[str] = []

    def awaits(self, key: str | None) -> bool:
        return key in self.declared and key not in self.keys

    @property
    def has_required(self) -> bool:
        return self.place.required <= self.keys

    def start(
        self, key: str, *, lead: str = "", written: str = "", is_object: bool = False
    ) -> None:
        """`lead` and `written` are the model's own JSON before the key, and up to the value."""
        is_misplaced = key not in self.declared and (
            key in (*WRAPPERS, self._name) or len(self._sent_keys) < len(self.declared)
        )
        if is_object and (types := self.place.member(key).types):
            is_misplaced |= "object" not in types
        if self._held is None and ((is_misplaced and self._out.mends) or key == UNNAMED):
            self._held = []
        if key in self.keys:
            self._out.remark("tool_arguments")
            self._repeats_a_key = True
        self.ending = None
        if not self.keys:
            lead = "{" + lead
        elif "," not in lead:
            lead = ", "
        self._send(lead + (written or f"{encode_basestring(key)}: "))
        self.values.start(key)
        self.keys.add(key)
        if self._held is None and key in self.declared:
            self._sent_keys.add(key)

    def write(self, text: str) -> None:
        self.values.add(text)
        self._send(text)

    def _send(self, text: str) -> None:
        self._is_blank &= not text
        if self._held is None:
            self._out.arguments(text)
        else:
            self._held.append(text)

    def close(self, space: str = "") -> None:
        self.ending = space + "}"

    def add_stray(self, text: str) -> None:
        """Text from inside the call. It follows the call, whose arguments must come in one run."""
        self._stray.append(text)

    def end(self, *, is_whole: bool) -> None:
        stray = "".join(self._stray)
        self.is_broken |= not is_whole and self.ending is None
        ending = "{" * self._is_blank + self.ending if self.ending else ""
        text = "".join(self._held or ()) + ending
        if self._held and self.ending and not self._repeats_a_key:
            text = self._refitted(text)
        if self.ending and (self._has_lost_one(stray) or self._is_misread()):
            self._out.flag("tool_call")
            self.is_broken, text = True, text.removesuffix("}")
        self._out.arguments(text)
        if not self.is_broken:
            self._out.end_call()
        if stray:
            self._out.content(stray)

    def _refitted(self, text: str) -> str:
        spelled = self._out.vocabulary.from_symbols(text)
        is_all = spelled.startswith("{")
        try:
            whole = spelled if is_all else "{" + spelled.partition(",")[2]
            members = from_json(whole, allow_inf_nan=False)
            fitted = refitted(members, self._name, self.place, self._sent_keys)
            if fitted is None or fitted == members:
                return text
            rest = json.dumps(fitted, ensure_ascii=False, allow_nan=False)[1:]
        except ValueError:
            return text
        self._out.flag("tool_arguments")
        self.keys = self.keys - members.keys() | fitted.keys()
        return ("{" if is_all else ", " * bool(fitted)) + rest

    def _has_lost_one(self, stray: str) -> bool:
        if UNNAMED in self.keys and self.is_repaired:
            return True
        keys = keys_in(stray)
        if keys & {*self.declared, *WRAPPERS} or (keys and self.place.is_open):
            return True
        return (self.is_repaired or bool(stray)) and not self.has_required

    def _is_misread(self) -> bool:
        if self._repeats_a_key and self._out.mends and self.values.differ_for_a_key():
            return True
        missing = self.declared - self.keys
        return self._out.may_drift and self.values.are_misread(
            missing, is_repaired=self.is_repaired
        )
