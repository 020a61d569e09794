"""The CUDA source with a switch on every branch, so that each can be broken without recompiling.

Every `if` and `?:` has two arms. A broken arm is never taken: the other one runs in its place.
"""

import re

import numpy as np

from model.backends.cuda import kernels

_SWITCH = """
extern "C" { int* switches; }  // the broken arm, then for each arm whether it was due
static bool branch(int number, bool taken) {
  const int arm = 2 * number + taken;
  switches[1 + arm] = 1;
  return taken != (arm == switches[0]);
}
"""
_BEFORE_A_CONDITION = re.compile(r"(return|[,;{?:]|[^=!<>]=)$")


def _condition_after(line, start):
    depth = 0
    for end in range(start, len(line)):
        depth += {"(": 1, ")": -1}.get(line[end], 0)
        if depth < 0:
            return start, end
    raise ValueError(f"a condition goes past the end of its line: {line}")


def _condition_before(line, end):
    depth = 0
    for start in range(end, 0, -1):
        before = line[start - 1]
        is_comparison = line[start - 1 : start + 1] == "=="
        if not depth and (
            before in "([" or (_BEFORE_A_CONDITION.search(line[:start]) and not is_comparison)
        ):
            return start, end
        depth += {")": 1, "]": 1, "(": -1, "[": -1}.get(before, 0)
    raise ValueError(f"a condition begins before its line: {line}")


class Branches:
    def __init__(self, folder):
        """Writes the changed source to `folder`. Sizes in a `#define` are left as they are."""
        self.arms = []  # what each is, in words
        for file in sorted(kernels._FOLDER.glob("*.cu*")):
            lines = file.read_text(encoding="utf-8").splitlines()
            changed = [self._switched(line, f"{file.name}:{n}") for n, line in enumerate(lines, 1)]
            text = _SWITCH * (file.suffix == ".cuh") + "\n".join(changed)
            (folder / file.name).write_text(text, encoding="utf-8")
        self.switches = np.zeros(1 + len(self.arms), np.int32)
        self.break_arm(None)

    def _switched(self, line, place):
        line = line.partition("//")[0]
        if line.startswith("#"):
            return line
        spans = [_condition_after(line, found.end()) for found in re.finditer(r"\bif \(", line)]
        spans += [_condition_before(line, found.start()) for found in re.finditer(r" \? ", line)]
        insertions = []
        for start, end in spans:
            insertions += [(start, f" branch({len(self.arms) // 2}, "), (end, ")")]
            self.arms += [f"{place} {line[start:end].strip()}: {taken}" for taken in (False, True)]
        for at, text in sorted(insertions, reverse=True):
            line = line[:at] + text + line[at:]
        return line

    def break_arm(self, arm):
        self.switches[0] = -1 if arm is None else arm

    def taken_by(self, work):
        self.switches[1:] = 0
        work()
        return set(np.flatnonzero(self.switches[1:]).tolist())
