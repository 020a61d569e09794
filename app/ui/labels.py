"""What the page calls each setting and each flag."""

SETTINGS = {  # English label, Russian label, Russian description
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
    "dry_base": (
        "DRY growth",
        "Рост DRY",
        "Во сколько раз штраф растёт с каждым словом или токеном",
    ),
    "dry_allowed_length": (
        "DRY free length",
        "Длина без штрафа DRY",
        "Сколько слов или токенов можно повторить",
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
        "Через запятую или по одному в строке; кот* — с любым окончанием",
    ),
    "whole_sentences": (
        "Whole sentences",
        "Целые предложения",
        "Заканчивать на последнем целом предложении",
    ),
    "memory": ("Memory", "Памятка", "Модель всегда видит её в начале, как бы ни рос текст"),
    "authors_note": (
        "Author's note",
        "Заметка автора",
        "Указание, которое модель видит за несколько строк до конца текста",
    ),
    "world_info": (
        "World info",
        "Сведения о мире",
        "Модель читает запись, только пока один из её ключей есть в недавнем тексте",
    ),
    "json_schema": ("JSON schema", "Схема JSON", "Писать только JSON по этой схеме"),
    "regex": ("Regex", "Регулярное выражение", "Писать только текст, который ему соответствует"),
    "grammar": ("Grammar", "Грамматика", "Писать только текст по этой грамматике GBNF или Lark"),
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
        "Не повторять цепочки из стольких слов или токенов; 0 — выкл.",
    ),
    "spare_words": (
        "Spare words and names",
        "Беречь слова и имена",
        "Штрафы считают слова, а не токены, и не обрывают слово или имя",
    ),
    "stop": ("Stop strings", "Стоп-строки", "По одной в строке; перевод строки пишется как \\n"),
    "seed": ("Seed", "Сид", "Позволяет повторить результат; по умолчанию новый"),
    "num_samples": (
        "Continuations to compare",
        "Вариантов для сравнения",
        "Пишутся одновременно, у каждого свой сид",
    ),
    "tidy_spaces": (
        "Tidy spaces",
        "Убирать лишние пробелы",
        "Для ruGPT2: «кто - то» станет «кто-то»",
    ),
}
ON_THE_PAGE = {  # where a flag's description does not fit its control
    "stop": "One on each line; write a line break as \\n",
    "ban": "Words or phrases, separated by commas or lines; word* is any ending",
    "dry_sequence_breakers": "A repeated run ends at these; one on each line",
    "memory": "The model always sees this first, however long the text grows",
    "world_info": "The model reads an entry only while one of its keys is in the recent text",
    "num_samples": "Written at once, each with its own seed",
}
FLAGS = {  # the label of each flag that has a field on the page
    "--model": "Path or hub id",
    "--tokenizer": "Tokenizer",
    "--num-attention-heads": "Attention heads",
    "--base": "Base model",
    "--adapter-strength": "Adapter strength",
    "--replay": "Replay",
    "--device": "Device",
    "--precision": "Precision",
    "--backend": "Backend",
    "--encoding": "Encoding",
    "--prompt-column": "Prompt column",
    "--text-column": "A table's column",
    "--speaker": "Speaker",
    "--as-is": "Keep wrapped lines and duplicates",
    "--method": "Method",
    "--epochs": "Epochs",
    "--learning-rate": "Learning rate",
}
