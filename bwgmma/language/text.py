"""Between text and token ids, with the checkpoint's own tokenizer and chat template."""

import datetime
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

from bwgmma.language.source import Source, extra

TEMPLATE = "chat_template.jinja"


class Tokenizer:
    def __init__(self, source: Source) -> None:
        self._source, library = source, extra("tokenizers", "a prompt in words")
        self._path = source.path("tokenizer.json")
        with self._blaming_the_file():
            self._tokenizer = library.Tokenizer.from_file(str(self._path))
        # The file may ask for either, and a prompt must be neither cut nor filled up.
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()

    def encode(self, text: str, *, chat: bool = False) -> list[int]:
        """With `chat` the text is a user's message, and the assistant's answer is to follow."""
        if any("\ud800" <= character <= "\udfff" for character in text):
            raise ValueError("the prompt is not valid UTF-8")
        text = self._as_chat(text) if chat else text
        with self._blaming_the_file():
            return self._tokenizer.encode(text, add_special_tokens=not chat).ids

    def continuation(self, prompt: list[int], new: list[int]) -> str:
        """Some tokenizers drop the space before a text's first token, so the prompt is decoded too."""
        with self._blaming_the_file():
            before, whole = self._tokenizer.decode(prompt), self._tokenizer.decode(prompt + new)
            return whole.removeprefix(before) if whole.startswith(before) else self._tokenizer.decode(new)

    @contextmanager
    def _blaming_the_file(self) -> Iterator[None]:
        """The library raises nothing narrower than `Exception`, and for a panic a type that it does not export."""
        try:
            yield
        except BaseException as error:
            if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
                raise
            raise ValueError(f"{self._path} is damaged: {error}") from None

    def _as_chat(self, text: str) -> str:
        config, file = self._source.json("tokenizer_config.json", needed=False), self._source.find(TEMPLATE)
        try:
            template = file.read_text("utf-8") if file else config.get("chat_template")
        except UnicodeDecodeError:
            raise ValueError(f"{file} is not UTF-8 text") from None
        if isinstance(template, list):
            template = next(
                (x.get("template") for x in template if isinstance(x, dict) and x.get("name") == "default"), None
            )
        if not isinstance(template, str):
            raise ValueError(f"{self._source.name} has no chat template")
        sandbox = extra("jinja2.sandbox", "a chat template").ImmutableSandboxedEnvironment
        environment = sandbox(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
        environment.globals.update(raise_exception=_refuse, strftime_now=datetime.datetime.now().strftime)
        special = {key: _content(value) for key, value in config.items() if key.endswith("_token") and value}
        given = {"messages": [{"role": "user", "content": text}], "tools": None, "documents": None}
        try:
            return environment.from_string(template).render(special | given, add_generation_prompt=True)
        except Exception as error:  # A template is a program.
            raise ValueError(f"the chat template of {self._source.name} fails: {error}") from None


def _content(token: Any) -> Any:
    return token.get("content") if isinstance(token, dict) else token


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)
