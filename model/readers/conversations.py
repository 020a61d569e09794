"""Recognises the rows of data sets that hold a conversation, and puts them in our one form."""

import ast
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from mpu_compat.messages import Message

from ..errors import ModelError
from .content import Account, Conversation, Role, Turn
from .tables.columns import column_key

# In each group of column names, the first that a row has is used.
DIALOGUES = ("messages", "conversations", "conversation", "dialog", "dialogue", "диалог")
QUESTIONS = (
    *("instruction", "prompt", "question", "query", "problem", "инструкция", "вопрос", "запрос"),
    *("задание", "input", "user", "human"),
)
ANSWERS = ("output", "response", "completion", "answer", "chosen", "ответ", "assistant", "solution")
# These all follow the question in its turn, as in a row with an instruction and a question.
_CONTEXTS = ("input", "inputs", "context", "контекст", "question", "вопрос")
_SYSTEM = ("system", "system_prompt")
COLUMNS = {*DIALOGUES, *QUESTIONS, *ANSWERS, *_CONTEXTS, *_SYSTEM, "history", "label"}
_OF_A_SAVED_CHAT = {"format", "revision", "writer"}  # Solotron's own bookkeeping
_ROLES: dict[str, Role] = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "bot", "model", "chatgpt", "bing", "bard"), "assistant"),
    **dict.fromkeys(("function_call",), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "function_response"), "tool"),
}


def main_column(names: Iterable[str]) -> str | None:
    """Returns the column that holds the dialogue or the answer, if the columns make a dialogue."""
    by_key = {column_key(name): name for name in names}
    answers = ANSWERS if by_key.keys() & {*QUESTIONS} else ("chosen",)
    return next((by_key[key] for key in (*DIALOGUES, *answers) if key in by_key), None)


def is_turn(value: Any) -> bool:
    return isinstance(value, dict) and ("role" in value or {"from", "value"} <= value.keys())


def is_message(value: Any) -> bool:
    """Is stricter than `is_turn`, for a list that could also be rows with a column "role"."""
    return is_turn(value) and str(value.get("role")) in _ROLES and "content" in value


def _structured(cell: Any) -> Any:
    """A table holds a list as JSON, or as pandas prints one."""
    if isinstance(cell, str) and cell.startswith(("[{", "[[", "[]", "[\n")):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, RecursionError, MemoryError, TypeError):
                return parse(cell)
    return cell


class _Row:
    def __init__(self, where: str, row: Mapping[str, Any], account: Account) -> None:
        self._where, self._account = where, account
        self.cells = {column_key(name): cell for name, cell in row.items()}

    def take(self, names: Iterable[str]) -> Any:
        return self.cells.pop(next((name for name in names if name in self.cells), ""), None)

    def _malformed(self) -> ModelError:
        return ModelError(
            Message(
                "{} is not a conversation in a known form. Give each turn a role and a content, "
                "or name a column of plain text with --text-column.",
                self._where,
            )
        )

    def text(self, content: Any) -> str:
        if isinstance(content, list):
            return "\n".join(filter(None, map(self._text_of_part, content)))
        if isinstance(content, dict):
            raise self._malformed()
        text = "" if content is None else str(content).replace("\r\n", "\n").strip("\n").rstrip()
        return re.sub(r"\A (?=\S)", "", text)  # a longer indent may be code

    def _text_of_part(self, part: Any) -> str:
        if isinstance(part, dict) and part.get("type") not in (
            None,
            "text",
            "input_text",
            "output_text",
        ):
            self._account.left_out[Message("attachments")] += 1
            return ""
        return self.text(part.get("text") or part.get("value") if isinstance(part, dict) else part)

    def turns(self, cell: Any, role: Role | None = None) -> Iterator[Turn]:
        """Yields the turns of a list of messages, or one turn of `role` for a plain text."""
        value = _structured(cell)
        value = [value] if is_turn(value) else value
        if isinstance(value, list) and all(map(is_turn, value)) and (value or not role):
            yield from map(self._turn, value)
        elif role:
            yield Turn(role, self.text(cell))
        elif isinstance(value, list) and all(isinstance(text, str) for text in value):
            yield from (
                Turn(("user", "assistant")[n % 2], self.text(t)) for n, t in enumerate(value)
            )
        elif value is not None:
            raise self._malformed()

    def _turn(self, message: dict[str, Any]) -> Turn:
        role = str(message.get("role") or message.get("from"))
        if role.lower() not in _ROLES:
            raise ModelError(
                Message(
                    "{} has the role {}. Use system, user, assistant or tool.",
                    self._where,
                    repr(role[:40]),
                )
            )
        content = next((message[k] for k in ("content", "value", "text") if message.get(k)), None)
        name, call_id, reasoning = (
            value if isinstance(value := message.get(key), str) and value else None
            for key in ("name", "tool_call_id", "reasoning_content")
        )
        calls = message.get("tool_calls")
        return Turn(
            _ROLES[role.lower()],
            self.text(content),
            name,
            calls if calls and isinstance(calls, list) else None,
            call_id,
            reasoning,
            0 if message.get("weight") == 0 else None,
        )

    def question_and_answer(self) -> Iterator[Turn]:
        history = _structured(self.take(["history"]))
        for pair in history if isinstance(history, list) else ():
            yield from self.turns(pair if isinstance(pair, list) else [pair])
        *earlier, question = self.turns(self.take(QUESTIONS), "user")
        content = question.content
        for name in _CONTEXTS:
            more = self.text(self.take([name]))
            if more and not (name in ("question", "вопрос") and more in content):
                content = f"{content}\n{more}" if content else more
        yield from self.with_answer([*earlier, question._replace(content=content)], ANSWERS)

    def with_answer(self, turns: list[Turn], columns: Sequence[str]) -> list[Turn]:
        """An answer that begins with another role than the assistant's is a whole conversation."""
        answer = list(self.turns(self.take(columns), "assistant"))
        return answer if answer and answer[0].role != "assistant" else turns + answer


def read(
    where: str, cells: Mapping[str, Any], account: Account, unused: dict[str, None]
) -> Conversation | None:
    """Returns None for a row that has nothing to learn from. Adds unread columns to `unused`."""
    row = _Row(where, cells, account)
    if str(row.take(["label"])).lower() == "false":
        account.left_out[Message("rows marked as bad answers")] += 1
        return None
    if row.cells.keys() & {*DIALOGUES}:
        turns = row.with_answer(list(row.turns(row.take(DIALOGUES))), ["chosen"])
    else:
        turns = list(row.question_and_answer())
        if not any(turn.role == "user" and turn.content for turn in turns):
            account.left_out[Message("rows without a question")] += 1
            return None
    if not any(turn.role == "system" for turn in turns):
        turns.insert(0, Turn("system", row.text(row.take(_SYSTEM))))
    turns = [turn for turn in turns if turn.content or turn.tool_calls]
    if not any(turn.role == "assistant" or turn.name for turn in turns):  # names come from chats
        account.left_out[Message("rows without an answer")] += 1
        return None
    if not row.cells.keys() >= _OF_A_SAVED_CHAT:
        unused.update((name, None) for name in cells if column_key(name) in row.cells)
    return Conversation(turns)
