"""The forms in which families of models write tool calls. Each is one file, and one row of FORMS."""

from functools import lru_cache

from cera_wgpu.errors import FormatError
from cera_wgpu.llm.text.tools.deepseek import DeepSeek3, DeepSeek31
from cera_wgpu.llm.text.tools.form import ToolForm
from cera_wgpu.llm.text.tools.gemma4 import Gemma4
from cera_wgpu.llm.text.tools.glm import Glm
from cera_wgpu.llm.text.tools.gpt_oss import GptOss
from cera_wgpu.llm.text.tools.granite3 import Granite3
from cera_wgpu.llm.text.tools.json_in_tags import JsonInTags
from cera_wgpu.llm.text.tools.lfm2 import Lfm2
from cera_wgpu.llm.text.tools.llama3 import Llama3
from cera_wgpu.llm.text.tools.mistral import Mistral
from cera_wgpu.llm.text.tools.mistral_nemo import MistralNemo
from cera_wgpu.llm.text.tools.muse_glimmer import MuseGlimmer
from cera_wgpu.llm.text.tools.nemotron import Nemotron
from cera_wgpu.llm.text.tools.qwen35 import Qwen35

# The first that recognizes a model's chat template is the model's.
FORMS: tuple[ToolForm, ...] = (
    GptOss(),
    MuseGlimmer(),
    Gemma4(),
    Qwen35(),
    Glm(),
    DeepSeek3(),
    DeepSeek31(),
    Nemotron(),
    JsonInTags(),
    Granite3(),
    Lfm2(),
    Mistral(),
    MistralNemo(),
    Llama3(),
)


@lru_cache(maxsize=8)
def find_form(template: str) -> ToolForm | None:
    return next((form for form in FORMS if form.recognizes(template)), None)


def needed_form(template: str) -> ToolForm:
    """Returns the form of the model's tool calls, and refuses a model whose form is unknown."""
    if (form := find_form(template)) is None:
        raise FormatError(
            "tools cannot be used with this model: its chat template has no known form of tool call; "
            f"the known forms are {', '.join(form.name for form in FORMS)}"
        )
    return form
