"""Chooses the page's language, and looks up its words, labels and messages in that language."""

from app.ui.labels import FLAGS, ON_THE_PAGE, SETTINGS
from app.ui.messages import Translator
from app.ui.russian import RUSSIAN
from model.settings import Settings

LANGUAGES = {"en": "English", "ru": "Русский"}
EXAMPLES = (
    "The lighthouse keeper had not spoken to anyone for three weeks when",
    "Recipe: a soup for a rainy evening\n\nIngredients:\n",
    "В тот вечер поезд остановился на станции, которой не было в расписании.",
    "Учёные из Новосибирска обнаружили, что",
)


class Words:
    def __init__(self, language: str) -> None:
        self.language = language
        self.table = RUSSIAN if language == "ru" else {}

    def __call__(self, english: str) -> str:
        return RUSSIAN[english] if self.table else english

    def message(self, english: str) -> str:
        return Translator(self.language, self._label_of).translate(english)

    def _label_of(self, name: str) -> str:
        """Returns the quoted label of the field for a flag or a setting."""
        if name not in FLAGS and name not in SETTINGS:
            return name
        label = self(FLAGS[name]) if name in FLAGS else self.setting(name)[0]
        return f"«{label}»" if self.table else f"“{label}”"

    def setting(self, name: str) -> tuple[str, str]:
        """Returns a setting's label and description, in English if it has no translation."""
        meaning = ON_THE_PAGE.get(name) or Settings.model_fields[name].description or ""
        if name not in SETTINGS:
            return name.replace("_", " ").capitalize(), meaning
        english, russian, russian_meaning = SETTINGS[name]
        return (russian, russian_meaning) if self.table else (english, meaning)


def preferred(accept_language: str) -> str:
    """Returns the first supported language in an Accept-Language header, or English."""
    codes = (entry.strip()[:2].lower() for entry in accept_language.split(","))
    return next((code for code in codes if code in LANGUAGES), "en")
