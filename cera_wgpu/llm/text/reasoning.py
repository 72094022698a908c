"""How families of models mark their reasoning."""

from typing import NamedTuple


class ReasoningForm(NamedTuple):
    opening: str
    closing: str
    label: str = ""  # text that follows the opening
    anywhere: bool = True  # or else only at the start of a reply, since an answer may well mention the tag
    answer_tags: tuple[str, ...] = ()  # around the answer that follows it


REASONING_FORMS = (
    ReasoningForm("<think>", "</think>", anywhere=False),
    ReasoningForm("[THINK]", "[/THINK]"),
    ReasoningForm("<|channel>", "<channel|>", "thought"),
)


def reasoning_form(template: str) -> ReasoningForm | None:
    """Returns the markers of the model's reasoning, or None for a model that does not reason."""
    form = next((form for form in REASONING_FORMS if form.closing in template), None)
    if form and "<response></response>" in template:  # Granite 3.3
        return form._replace(answer_tags=("<response>", "</response>"))
    return form
