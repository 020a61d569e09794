"""Short conversations whose words can be found again in whatever a template makes of them."""

from .messages import Turn
from .renderer import Renderer, TemplateFailed

QUESTION, ANSWER, NEXT_QUESTION, SYSTEM = "Qzx1", "Azx1", "Qzx2", "Szx1"


def turns_of(*roles_and_contents: str) -> list[Turn]:
    pairs = zip(roles_and_contents[::2], roles_and_contents[1::2])
    return [{"role": role, "content": content} for role, content in pairs]


PROBE = turns_of("user", QUESTION, "assistant", ANSWER, "user", NEXT_QUESTION)


def shows(renderer: Renderer, turns: list[Turn], *texts: str) -> bool:
    """Whether the template accepts `turns`, and its prompt has all of `texts`."""
    try:
        [prompt] = renderer.render(turns, [(len(turns), True)])
    except TemplateFailed:
        return False
    return all(text in prompt for text in texts)
