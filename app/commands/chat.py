"""The `chat` command."""

import argparse
import re
import secrets
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from app import console, files
from app.batches.forms import record_of
from app.commands.options import settings_of
from app.facts import headline
from app.ui import chats
from model import ModelError
from model.files.whole_files import json_line
from model.machine.interrupts import gentle_interrupt
from model.settings import Settings

if TYPE_CHECKING:
    from model.engine import Model

_HELP = """\
/retry         write the last reply again
/continue      add to the last reply
/history       show the chat, with the messages' numbers
/edit N TEXT   replace message N; after one of yours, the model replies anew
/system TEXT   set the system message, or with no text remove it
/new           begin another chat
/quit          or Ctrl-C; during a reply, Ctrl-C only stops it
End a line with \\ to add another line. Begin with // to send a message that begins with /."""


def run(args: argparse.Namespace, load: Callable[[], "Model"]) -> int:
    chat = chats.latest() if args.resume else chats.Chat(name="Chat", messages=[])
    saved = {name: value for name, value in chat.settings.items() if value not in ("", None)}
    args.defaults = args.defaults | saved  # those from the Chat tab; flags go on top
    settings = settings_of(args)
    if settings.num_samples > 1:
        raise ModelError(
            "A chat takes one reply at a time. Leave out --num-samples, and use /retry."
        )
    loaded = load()
    console.tell(headline(loaded.facts))
    loaded.question([{"role": "user", "content": ""}], settings)  # refuses a base model at once
    loaded.requests([], settings)
    talk = _Talk(loaded, settings, chat, args.json, saves=args.prompt is None or args.resume)
    if args.system is not None:
        talk.set_system(args.system)
    if args.prompt is not None:
        return 0 if talk.say(args.prompt) else 130
    if args.resume:
        talk.show_history()
    if not sys.stdin.isatty():
        piped = files.read_stream(sys.stdin.buffer, "the piped text", args.encoding)
        lines = (line.replace("\0", "\n") for line in piped.replace("\\\n", "\0").split("\n"))
        return 0 if all(talk.take(line) for line in lines) or talk.has_quit else 130
    console.tell("Type a message, or /help.")
    while not talk.has_quit:
        try:
            talk.take(_typed())
        except EOFError:
            break
        except ModelError as error:
            console.tell(f"Error: {error}")
    return 0


def _typed() -> str:
    console.tell("")
    lines = [console.typed()]
    while lines[-1].endswith("\\"):
        lines[-1:] = lines[-1][:-1], console.typed()
    return "\n".join(lines)


class _Talk:
    """One conversation. Its methods return False if the user stopped a reply or has quit."""

    def __init__(
        self, loaded: "Model", settings: Settings, chat: chats.Chat, as_json: bool, saves: bool
    ) -> None:
        self._loaded, self._settings, self._as_json, self._saves = loaded, settings, as_json, saves
        self._open(chat)
        self.has_quit = False

    def _open(self, chat: chats.Chat) -> None:
        self._chat = chat.model_copy(update={"writer": secrets.token_hex(8), "sequence": 0})
        self._messages: list[dict[str, Any]] = list(chat.messages)
        self._retries = 0  # moves a fixed seed, or every retry would be the same

    def take(self, line: str) -> bool:
        if not re.match(r"/[a-z]+(\s|$)", line):
            return self.say(re.sub("^//", "/", line)) if line.strip() else True
        command, _, rest = line.rstrip().partition(" ")
        match command:
            case "/retry":
                self._retries += 1
                return self._reply(self._messages[: len(self._messages) - self._ends_in_reply])
            case "/continue":
                return self._reply(self._messages)
            case "/edit":
                return self._edit(*rest.partition(" ")[::2])
            case "/history":
                self.show_history()
            case "/system":
                self.set_system(rest)
            case "/new":
                self._open(chats.Chat(name="Chat", messages=self._messages[: self._has_system]))
            case "/quit" | "/exit":
                self.has_quit = True
            case "/help":
                console.tell(_HELP)
            case _:
                raise ModelError(f"There is no command {command[:40]}. These are all:\n{_HELP}")
        return not self.has_quit

    @property
    def _ends_in_reply(self) -> bool:
        return bool(self._messages) and self._messages[-1]["role"] == "assistant"

    @property
    def _has_system(self) -> bool:
        return bool(self._messages) and self._messages[0]["role"] == "system"

    def say(self, text: str) -> bool:
        self._retries = 0
        return self._reply([*self._messages, {"role": "user", "content": text}])

    def set_system(self, text: str) -> None:
        system = [{"role": "system", "content": text}] if text.strip() else []
        self._keep([*system, *self._messages[self._has_system :]])

    def show_history(self) -> None:
        for number, message in enumerate(self._messages, 1 - self._has_system):
            console.tell(f"{number}. {message['role'].capitalize()}: {message['content']}")

    def _edit(self, number: str, text: str) -> bool:
        """If more was said after an edited question's reply, the chat goes on as a copy."""
        count = len(self._messages) - self._has_system
        if not (number in map(str, range(1, count + 1)) and text.strip()):
            raise ModelError(
                "Give a message's number from /history and a text, as in /edit 1 Hello."
            )
        *earlier, old = self._messages[: int(number) + self._has_system]
        edited = [*earlier, old | {"content": text}]
        if old["role"] != "user":
            self._keep(edited + self._messages[len(edited) :])
            return True
        if int(number) < count - 1:
            self._open(chats.Chat(name=self._chat.name, messages=[]))
        self._keep(edited)
        return self._reply(edited)

    def _reply(self, messages: list[dict[str, Any]]) -> bool:
        if all(message["role"] == "system" for message in messages):
            raise ModelError("There is no message to reply to yet. Type one.")
        loaded = self._loaded
        question = loaded.question(messages, self._settings)
        [request] = question.asked(loaded.requests([question.prompt.ids], question.settings))
        request = replace(request, seed=request.seed + self._retries)
        if messages[-1]["role"] == "user":
            if len(messages) > len(self._messages):
                self._keep(messages)
            messages = [*messages, {"role": "assistant", "content": ""}]
        reply, reasoning = dict(messages[-1]), ""
        with gentle_interrupt() as interrupted:
            for update in question.replies(loaded.run([request], interrupted.is_set)):
                if update.error:
                    raise update.error
                if update.reasoning and not (reasoning or self._as_json):
                    console.tell("[Thinking; --json or the Chat tab shows the reasoning]")
                reasoning, reply["content"] = (
                    reasoning + update.reasoning,
                    reply["content"] + update.text,
                )
                if not self._as_json:
                    console.show(update.text + "\n" * update.ends)
                elif update.sample:
                    console.show(json_line(record_of(update.sample, {})))
                if update.sample and update.sample.finish_reason == "length":
                    console.tell("[The length limit ended the reply; /continue adds to it]")
        if reasoning:
            reply["reasoning_content"] = reply.get("reasoning_content", "") + reasoning
        if reply["content"] or reasoning:
            self._keep([*messages[:-1], reply])
        return not interrupted.is_set()

    def _keep(self, messages: list[dict[str, Any]]) -> None:
        self._messages, chat = messages, self._chat
        if not self._saves or not (messages[self._has_system :] or chat.revision):
            return
        changes = {"messages": messages, "sequence": chat.sequence + 1}
        if not chat.revision:
            changes |= {"id": secrets.token_hex(8), "name": chats.name_for(messages)}
        try:
            self._chat = chats.shelf.save(chat.model_copy(update=changes))
        except ModelError as error:
            console.tell(f"Note: The chat is not saved. {error}")
