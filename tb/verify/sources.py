"""A user's Verilog: its files, include folders and defines, from the command line and from file lists."""

import os
import re
import shlex
from dataclasses import dataclass, field
from pathlib import Path

NAME = r"[A-Za-z_][\w$]*"
LITERAL = r"""-?\d[\d_]*(\.\d+)?|\d*'[sS]?[bodhBODH][\da-fA-F_]+|"[^"\\\n]*\""""
COMMENT = re.compile(r"/\*.*?\*/|(?:^|(?<=\s))(?://|#)[^\n]*", re.DOTALL)


def parameter_of(text: str) -> tuple[str, str]:
    if not (found := re.fullmatch(rf"({NAME})=({LITERAL})", text)):
        raise ValueError(f"--parameter takes NAME=VALUE, with a Verilog number or a quoted string, not {text!r}")
    return found[1], found[2]


@dataclass
class Sources:
    files: list[Path] = field(default_factory=list)
    include_folders: list[Path] = field(default_factory=list)
    defines: list[str] = field(default_factory=list)  # NAME or NAME=VALUE.
    library_folders: list[Path] = field(default_factory=list)  # Each module in a file of its name.
    library_suffixes: list[str] = field(default_factory=lambda: [".v", ".sv"])

    def add_file_list(self, path: Path, *, relative_to_list: bool, parents: tuple[Path, ...] = ()) -> None:
        """Paths in the list count from the current folder, as after `-f`, or from the list's, as after `-F`."""
        if path.resolve() in parents:
            raise ValueError(f"the file list {path} includes itself")
        words, base = iter(_words_of(path)), path.parent if relative_to_list else Path()
        for word in words:
            key, *values = [each for each in word.split("+") if each] if word[:1] == "+" else [word]
            if word in ("-f", "-F", "-v", "-y"):
                if (argument := next(words, None)) is None:
                    raise ValueError(f"the file list {path} ends after {word}")
                if word in ("-f", "-F"):
                    self.add_file_list(
                        base / argument, relative_to_list=word == "-F", parents=(*parents, path.resolve())
                    )
                else:
                    (self.files if word == "-v" else self.library_folders).append(base / argument)
            elif word.startswith(("+incdir+", "-I")):
                self.include_folders += [base / each for each in values or [key[2:]]]
            elif word.startswith(("+define+", "-D")):
                self.defines += values or [key[2:]]
            elif word.startswith("+libext+"):
                self.library_suffixes = values
            elif word.startswith(("+", "-")):
                raise ValueError(
                    f"the file list {path} has the option {word}; "
                    "it may hold files, +incdir+, +define+, +libext+, -I, -D, -f, -F, -v and -y"
                )
            else:
                self.files.append(base / word)

    def check(self) -> None:
        if not self.files:
            raise ValueError("name at least one Verilog file, or a file list with -f")
        for path in self.files:
            if not path.is_file():
                raise ValueError(f"the Verilog file {path} does not exist")
        for folder in (*self.include_folders, *self.library_folders):
            if not folder.is_dir():
                raise ValueError(f"the folder {folder} does not exist")
        for define in self.defines:
            if not re.fullmatch(rf"{NAME}(=.*)?", define):
                raise ValueError(f"a define is NAME or NAME=VALUE, not {define!r}")


def _words_of(path: Path) -> list[str]:
    try:
        words = shlex.split(COMMENT.sub("", path.read_text("utf-8-sig")))
    except (OSError, ValueError) as error:
        raise ValueError(f"cannot read the file list {path}: {getattr(error, 'strerror', error)}") from None
    return [os.path.expandvars(re.sub(r"\$\((\w+)\)", r"${\1}", word)) for word in words]
