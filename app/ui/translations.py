"""The page's words. English is the key; messages from the model stay in English."""

from model.settings import Settings

LANGUAGES = {"en": "English", "ru": "Русский"}
EXAMPLES = (
    "The lighthouse keeper had not spoken to anyone for three weeks when",
    "Recipe: a soup for a rainy evening\n\nIngredients:\n",
    "В тот вечер поезд остановился на станции, которой не было в расписании.",
    "Учёные из Новосибирска обнаружили, что",
)
_SETTINGS = {  # English label, Russian label, Russian description
    "max_new_tokens": ("Length", "Длина", "Сколько токенов писать, не больше"),
    "min_new_tokens": (
        "Least length",
        "Наименьшая длина",
        "Сколько токенов написать, прежде чем можно закончить",
    ),
    "temperature": (
        "Temperature",
        "Температура",
        "Чем выше, тем разнообразнее; 0 — без случайности",
    ),
    "top_k": ("Top-k", "Top-k", "Выбирать из стольких самых вероятных токенов; 0 — выкл."),
    "top_p": ("Top-p", "Top-p", "Выбирать из самых вероятных токенов с такой суммой; 0 — выкл."),
    "min_p": ("Min-p", "Min-p", "Отбрасывать токены слабее этой доли от лучшего; 0 — выкл."),
    "typical_p": (
        "Typical-p",
        "Typical-p",
        "Выбирать из самых типичных токенов с такой суммой; 1 — выкл.",
    ),
    "dry_multiplier": (
        "DRY penalty",
        "Штраф DRY",
        "За продолжение цепочки, которая уже была; 0 — выкл.",
    ),
    "dry_base": ("DRY growth", "Рост DRY", "Во сколько раз штраф растёт с каждым токеном"),
    "dry_allowed_length": (
        "DRY free length",
        "Длина без штрафа DRY",
        "Сколько токенов можно повторить",
    ),
    "dry_penalty_last_n": (
        "DRY range",
        "Окно DRY",
        "На сколько токенов смотреть назад; -1 — на все",
    ),
    "dry_sequence_breakers": (
        "DRY breakers",
        "Разделители DRY",
        "На них повтор обрывается; по одному в строке",
    ),
    "ban": (
        "Banned words",
        "Запрещённые слова",
        "По слову или фразе в строке; кот* — с любым окончанием",
    ),
    "whole_sentences": (
        "Whole sentences",
        "Целые предложения",
        "Заканчивать на последнем целом предложении",
    ),
    "memory": ("Memory", "Памятка", "Модель всегда видит её в начале, как бы ни рос текст"),
    "num_beams": ("Beams", "Лучи", "Искать самый вероятный из стольких текстов сразу; 1 — выкл."),
    "length_penalty": (
        "Length bonus",
        "Бонус за длину",
        "Для лучей: выше 0 — длиннее, ниже 0 — короче",
    ),
    "repetition_penalty": (
        "Repetition penalty",
        "Штраф за повтор",
        "Ослаблять токены, которые есть в тексте; 1 — выкл.",
    ),
    "presence_penalty": (
        "Presence penalty",
        "Штраф за присутствие",
        "Вычитается из логитов уже написанных токенов",
    ),
    "frequency_penalty": (
        "Frequency penalty",
        "Штраф за частоту",
        "Вычитается за каждое появление токена",
    ),
    "no_repeat_ngram_size": (
        "No repeated runs",
        "Запрет повторов",
        "Не повторять цепочки из стольких токенов; 0 — выкл.",
    ),
    "stop": ("Stop strings", "Стоп-строки", "По одной в строке; перевод строки пишется как \\n"),
    "seed": ("Seed", "Сид", "Позволяет повторить результат; по умолчанию новый"),
    "num_samples": (
        "Continuations to compare",
        "Вариантов для сравнения",
        "Пишутся одновременно, у каждого свой сид",
    ),
    "greedy": ("Greedy", "Жадный выбор", "Всегда брать самый вероятный токен"),
    "tidy_spaces": (
        "Tidy spaces",
        "Убирать лишние пробелы",
        "Для ruGPT2: «кто - то» станет «кто-то»",
    ),
}
_ON_THE_PAGE = {  # where a flag's description does not fit its control
    "stop": "One on each line; write a line break as \\n",
    "ban": "A word or phrase on each line; word* is any ending",
    "dry_sequence_breakers": "A repeated run ends at these; one on each line",
    "memory": "The model always sees this first, however long the text grows",
    "num_samples": "Written at once, each with its own seed",
    "greedy": "Always take the likeliest token",
}
RUSSIAN = {
    "Write": "Текст",
    "Model": "Модель",
    "Batch": "Пакет",
    "Generate": "Продолжить",
    "Stop": "Стоп",
    "Retry": "Заново",
    "Compare": "Варианты",
    "Undo": "Отменить",
    "Redo": "Вернуть",
    "Keep": "Оставить",
    "Text": "Текст",
    "Start a text, and the model will continue it.": "Начните текст, и модель его продолжит.",
    "Or start from an example:": "Или начните с примера:",
    "Draft name": "Название черновика",
    "Drafts": "Черновики",
    "Untitled": "Без названия",
    "New": "Новый",
    "Open .txt": "Открыть .txt",
    "Download": "Скачать",
    "Delete": "Удалить",
    "Delete the draft {name}?": "Удалить черновик «{name}»?",
    "Saved": "Сохранено",
    "Saving…": "Сохраняется…",
    "Kept in this browser only": "Сохранено только в браузере",
    "Another tab changed this draft, so yours is now {name}.": "Черновик изменён в другой вкладке, поэтому ваш сохранён как «{name}».",
    "Your own text after this point stays in the draft {name}.": "Ваш текст после этого места остался в черновике «{name}».",
    "The server does not answer. Your text is kept.": "Сервер не отвечает. Текст не потерян.",
    "Tokens": "Токены",
    "Click a token to see what else the model considered.": "Нажмите на токен, чтобы увидеть, что ещё рассматривала модель.",
    "Continue from here with:": "Продолжить отсюда с токена:",
    "likely": "вероятно",
    "unlikely": "маловероятно",
    "{used} of {context} tokens": "Токенов: {used} из {context}",
    "{slid} slid out": "вышло за контекст: {slid}",
    "{speed} tokens/s": "{speed} ток./с",
    "seed {seed}": "сид {seed}",
    "The model ended the text": "Модель закончила текст",
    "Reached a stop string": "Встретилась стоп-строка",
    "Reached the length": "Достигнута заданная длина",
    "Stopped": "Остановлено",
    "Waiting for the model…": "Ожидание модели…",
    "Preset": "Стиль",
    "Story": "Проза",
    "Balanced": "Обычный",
    "Careful": "Осторожный",
    "Adventurous": "Смелый",
    "Greedy": "Жадный",
    "All settings": "Все настройки",
    "Suggested and recent": "Предлагаемые и недавние",
    "Path or hub id": "Путь или имя на Hugging Face",
    "A checkpoint's file or folder on the computer that runs Solotron": "Файл или папка чекпойнта на компьютере, где запущен Solotron",
    "Tokenizer": "Токенизатор",
    "Attention heads": "Головы внимания",
    "Base model, for a LoRA adapter": "Базовая модель для адаптера LoRA",
    "Found by itself": "Определяется автоматически",
    "Device": "Устройство",
    "Precision": "Точность",
    "Load": "Загрузить",
    "Loading {name}…": "Загружается {name}…",
    "Loading weights": "Чтение весов",
    "Tuning the kernels for this card": "Настройка ядер под эту видеокарту",
    "Measuring the head count": "Определение числа голов",
    "No model is loaded": "Модель не загружена",
    "Attention heads must be a whole number.": "Число голов внимания должно быть целым.",
    "Running on": "Работает на",
    "Layout": "Формат",
    "Layers": "Слои",
    "Width": "Ширина",
    "Heads": "Головы",
    "Context": "Контекст",
    "Embedding rows": "Строки эмбеддинга",
    "Parameters": "Параметры",
    "Shards": "Части",
    "Memory": "Память",
    "Container": "Контейнер",
    "Files": "Файлы",
    "Pickle imports": "Импорты в pickle",
    "Note": "Примечание",
    "Prompts: one on each line, or a table": "Начала текстов: по одному в строке или таблица",
    "Prompt column": "Столбец с текстами",
    "Samples for each prompt": "Продолжений на каждую строку",
    "The other settings are those on the Write tab": "Остальные настройки берутся с вкладки «Текст»",
    "Run": "Запустить",
    "Stop the batch": "Остановить пакет",
    "Choose a file first.": "Сначала выберите файл.",
    "A batch is running. Stop it first.": "Пакет ещё выполняется. Сначала остановите его.",
    "{finished} of {total} done": "Готово: {finished} из {total}",
    "Download results": "Скачать результаты",
    "Progress and results will appear here.": "Здесь появятся ход работы и результаты.",
    "Train": "Обучение",
    "Training…": "Идёт обучение…",
    "Texts: .txt, .md, .csv or .jsonl": "Тексты: .txt, .md, .csv или .jsonl",
    "Or a file or folder": "Или файл либо папка",
    "On the computer that runs Solotron": "На компьютере, где запущен Solotron",
    "Chosen by itself": "Автоматически",
    "Every weight": "Все веса",
    "Method": "Способ",
    "Each line is a sample of its own": "Каждая строка — отдельный пример",
    "Epochs": "Эпохи",
    "Learning rate": "Скорость обучения",
    "A table's column": "Столбец таблицы",
    "Encoding": "Кодировка",
    "Start training": "Начать обучение",
    "It trains a copy of the model that is loaded. You can write again once the run ends or you stop it.": "Обучается копия загруженной модели. Писать снова можно, когда обучение закончится или вы его остановите.",
    "Choose texts or drafts first.": "Сначала выберите тексты или черновики.",
    "Runs": "Запуски",
    "Resume": "Продолжить обучение",
    "Write with the result": "Писать с этой моделью",
    "Finished": "Завершено",
    "Finished: the held-out loss stopped falling": "Завершено: потери на проверке больше не падают",
    "Failed": "Ошибка",
    "Getting ready…": "Подготовка…",
    "Reading the texts": "Чтение текстов",
    "about {minutes} min left": "осталось около {minutes} мин",
    "The result is from step {best_step}": "Результат — с шага {best_step}",
    "Step {done} of {steps}": "Шаг {done} из {steps}",
    "Step {step}": "Шаг {step}",
    "Before training": "До обучения",
    "Data": "Данные",
    "Folder": "Папка",
    "{tokens} tokens, and {held_out_tokens} held out": "Токенов: {tokens}, и для проверки: {held_out_tokens}",
    "about {size} GiB": "около {size} ГиБ",
    "The model has started to learn the texts by heart. The best one, from step {overfit}, is kept.": "Модель начала заучивать тексты наизусть. Лучшая, с шага {overfit}, сохранена.",
    "Loss: lower is better": "Потери: чем ниже, тем лучше",
    "training": "обучение",
    "held out": "проверка",
}


class Words:
    def __init__(self, language: str) -> None:
        self.language = language
        self.table = RUSSIAN if language == "ru" else {}

    def __call__(self, english: str) -> str:
        return RUSSIAN[english] if self.table else english

    def setting(self, name: str) -> tuple[str, str]:
        """Its label and its description. One that is not listed above has its own, in English."""
        meaning = _ON_THE_PAGE.get(name) or Settings.model_fields[name].description or ""
        if name not in _SETTINGS:
            return name.replace("_", " ").capitalize(), meaning
        english, russian, russian_meaning = _SETTINGS[name]
        return (russian, russian_meaning) if self.table else (english, meaning)


def preferred(accept_language: str) -> str:
    """Browsers list their languages best first."""
    codes = (entry.strip()[:2].lower() for entry in accept_language.split(","))
    return next((code for code in codes if code in LANGUAGES), "en")
