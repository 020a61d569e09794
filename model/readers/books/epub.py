"""EPUB 2 and 3: the chapters that the spine lists, in its order."""

import posixpath
from urllib.parse import unquote

from mpu_compat.messages import Message

from ...errors import ModelError
from ..content import Account
from ..sources import Source, cut_short, damaged
from . import html
from .markup import Attributes, Markup, decode_markup

_MOSTLY_LINKS = 0.8  # of a chapter's characters, in a table of contents that is not marked as one


class _Tags(Markup):
    """Collects the attributes of every element, by its tag."""

    def __init__(self, source: Source) -> None:
        super().__init__()
        self.found: dict[str, list[Attributes]] = {}
        self.parse(decode_markup(source.whole(), source.name, None, Account("", "")), source.name)

    def start(self, tag: str, attributes: Attributes) -> None:
        self.found.setdefault(tag, []).append(attributes)

    def all(self, tag: str) -> list[Attributes]:
        return self.found.get(tag, [])


def _path(folder: str, link: str) -> str:
    return posixpath.normpath(posixpath.join(folder, unquote(link.partition("#")[0]))).lower()


def _chapters(files: dict[str, Source], name: str, account: Account) -> list[str]:
    container = files.get("meta-inf/container.xml")
    roots = _Tags(container).all("rootfile") if container else []
    root = _path("", roots[0].get("full-path", "")) if roots else ""
    if root not in files:
        raise damaged(name, "content.opf")
    package, folder = _Tags(files[root]), posixpath.dirname(root)
    items = {item.get("id"): item for item in package.all("item")}
    contents = {
        _path(folder, link.get("href", ""))
        for link in package.all("reference")
        if link.get("type") == "toc" and "#" not in link.get("href", "")
    }
    chapters = []
    for entry in package.all("itemref"):
        item = items.get(entry.get("idref"), {"href": entry.get("idref", "")})
        path = _path(folder, item.get("href", ""))
        if "nav" in item.get("properties", "").split() or path in contents:
            account.left_out[Message("navigation")] += 1
        elif entry.get("linear") == "no":
            account.left_out[Message("pages outside the reading order")] += 1
        elif not item.get("media-type", "").startswith("image/"):
            chapters.append(path)
    return list(dict.fromkeys(chapters))


def _locked(files: dict[str, Source]) -> set[str]:
    """Returns the encrypted files. A book without DRM may list its fonts here."""
    listing = files.get("meta-inf/encryption.xml")
    links = _Tags(listing).all("cipherreference") if listing else []
    return {_path("", link.get("uri", "")) for link in links}


def read(members: dict[str, Source], name: str, account: Account) -> str:
    files = {path.lower(): source for path, source in members.items()}  # links may differ in case
    chapters = _chapters(files, name, account)
    if _locked(files).intersection(chapters):
        raise ModelError(
            Message("{} is locked with DRM, so its text cannot be read. Use a DRM-free copy.", name)
        )
    texts = []
    for path in chapters:
        if (source := files.get(path)) is None:
            account.note(Message("{} lacks its chapter {}. The rest is read.", name, path))
            continue
        raw = source.whole()
        try:
            markup = decode_markup(raw, source.name, None, account)
        except ModelError:  # its advice, to save the text again, is no use inside a book
            raise damaged(name, path) from None
        page = html.parse(markup, source.name, account)
        if not page.was_closed and "</body" not in markup.lower():
            raise cut_short(source.name)
        text = page.paragraphs.text()
        if page.linked_characters > _MOSTLY_LINKS * len(text) and markup.count("href=") > 3:
            account.left_out[Message("navigation")] += 1
        elif text:
            texts.append(text)
    return "\n\n".join(texts)
