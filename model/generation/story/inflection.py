"""The forms of a word, so that the key "Анна" is found in "Анной" and "ship" in "ships".

Forms are made from the key's ending, with no dictionary, since a story's names are often invented.
A stemmer would not do: it gives Иван and ива one stem, and Иванов and Иванова two.
"""

import re
from functools import lru_cache

_HARD_PLURAL, _SOFT_PLURAL = "ам ами ах", "ям ями ях"
_PLURAL_ADJECTIVE = "ые ие ых их ым им ыми ими"
_ADJECTIVE = f"ого его ому ему ом ем {_PLURAL_ADJECTIVE}"
# What may take the place of a nominative's ending. "-" is no ending at all. ё is written as е.
_ENDINGS = {
    **dict.fromkeys(("ый", "ий", "ой", "ое", "ее"), _ADJECTIVE),
    **dict.fromkeys(("ая", "яя"), f"ой ей ую юю ою ею {_PLURAL_ADJECTIVE}"),
    **dict.fromkeys(("ые", "ие"), _PLURAL_ADJECTIVE),
    "а": f"ы и е у ой ою ей ею {_HARD_PLURAL}",
    "я": f"и е ю ей ею ь й {_SOFT_PLURAL}",
    "й": f"я ю ем е и {_SOFT_PLURAL}",
    "ь": f"я ю ем е и ью ей {_SOFT_PLURAL} {_HARD_PLURAL}",
    "о": f"а у ом е {_HARD_PLURAL}",
    "е": f"я ю ем а у и ей й {_SOFT_PLURAL} {_HARD_PLURAL}",
    "ы": f"ов - {_HARD_PLURAL}",
    "и": f"ов ев ей - {_SOFT_PLURAL} {_HARD_PLURAL}",
    "": f"а у ом ем е ы и ей {_HARD_PLURAL}",
}
# These genitive plurals would make other names of a name: Иванов of Иван, Александр of Александра.
_NOT_OF_NAMES = {"": "ов ев", "й": "ев", "а": "-", "о": "-"}
_SURNAME = re.compile("(ов|ев|ин|ын)$")
_FLEETING_VOWEL = re.compile("(.)[ое]([клмнртвцсб])$")  # Павел and Павла, замок and замка
_IRREGULAR = {"мать": "матерь", "дочь": "дочерь", "имя": "имень", "время": "времень"}
_VOWELS = "аеиоуыэюя"


@lru_cache(maxsize=1 << 16)
def forms_of(word: str, is_name: bool) -> frozenset[str]:
    """`word` is a nominative in lower case. Some of the forms are not words, which does no harm."""
    if not re.fullmatch("[а-я]+", word):
        plurals = [f"{word}s", f"{word}es", re.sub("y$", "ies", word)]
        return frozenset([word, *plurals * (len(word) > 2 and word.isalpha())])
    forms = {word}
    if len(word) < 3 - is_name:
        return frozenset(forms)
    base = _IRREGULAR.get(word, word)
    for ending, others in _ENDINGS.items():
        if not base.endswith(ending) or (not ending and base[-1] in f"{_VOWELS}йь"):
            continue
        stem = base.removesuffix(ending)
        others += "" if is_name else f" {_NOT_OF_NAMES.get(ending, '')}"
        others += " ым ых ыми" if not ending and _SURNAME.search(stem) else ""
        stems = _with_fleeting_vowel(stem) if ending in ("", "ь") else [stem]
        forms.update(one + other.strip("-") for one in stems for other in others.split())
    return frozenset(form for form in forms if len(form) > 2 or form == word)


def _with_fleeting_vowel(stem: str) -> list[str]:
    """Returns the stem, and the stem without a last vowel that the other cases may drop."""
    if not (found := _FLEETING_VOWEL.search(stem)):
        return [stem]
    before, last = found.groups()
    filler = "й" if before in _VOWELS else "ь" if before == "л" and stem[-2] == "е" else ""
    return [stem, stem[:-2] + filler + last]
