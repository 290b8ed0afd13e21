"""Any history that a client can build up can be sent, to any model, by any protocol."""

import pytest

from tests.support import families, models
from tests.support.histories import History, Part, Turn, as_sent
from tokenway.config.settings import FormatSettings, PipelineSettings
from tokenway.core.errors import InvalidRequest
from tokenway.formats.model_format import ModelFormat
from tokenway.gateway.catalogue import Catalogue
from tokenway.gateway.prepare import prepare_now
from tokenway.protocols.decoding import decode_json
from tokenway.protocols.endpoints import ENDPOINTS
from tokenway.protocols.tokenizer import rendered

ROUTES = {"chat": "/v1/chat/completions", "messages": "/v1/messages", "responses": "/v1/responses"}
MAKERS = sorted(path.name.removesuffix(".tar.xz") for path in models.SHARED.glob("models/*.xz"))
OTHER_TEMPLATES = [
    *sorted(models.SHARED.glob("golden/templates/*.jinja")),
    *sorted(models.SHARED.glob("golden/mlc/presets/*.json"))[::8],  # One class reads them all.
]
HISTORIES = 24


def golden(load, names):
    return [pytest.param((load, name), id=name, marks=pytest.mark.golden) for name in names]


@pytest.fixture(
    scope="module",
    params=[
        *(pytest.param((models.model, name), id=name) for name in (*models.FAMILIES, models.SMOL)),
        *golden(models.model, MAKERS),
        *golden(families.on_bytes, families.NAMES),
    ],
)
def model(request):
    load, name = request.param
    return load(name)


def renderer(model, protocol, *, strict=False):
    settings = PipelineSettings(model=model.files.name, strict=strict)
    catalogue = Catalogue.without_engine(settings, model)

    def prepared(history):
        raw = decode_json(as_sent(getattr(history, protocol)()), settings)
        return prepare_now(catalogue, ENDPOINTS[ROUTES[protocol]], raw)

    def render(history):
        """A question may be refused for its media, and then the user says something else."""
        try:
            request = prepared(history)
        except InvalidRequest:
            if strict:
                raise
            *_, question = (turn for turn in history.turns if turn.role == "user")
            assert {"image", "audio"} & {part.kind for part in question.parts}
            history.turns.append(Turn("user", [Part("text", "Never mind.")]))
            request = prepared(history)
        prompt = request.prompt(must_fit=False)
        if not (history.tools and model.parsers.loses_calls):  # Refused, whatever the history.
            request.served.pipeline.readers(request.task, request.adjustments)(prompt)
        return prompt, request.adjustments.fields

    return render


@pytest.mark.parametrize("protocol", ROUTES)
def test_no_history_is_refused_and_no_text_is_lost(model, protocol):
    assert_all_are_whole(model, protocol, f"{protocol} {model.files.vocabulary.size}", HISTORIES)


@pytest.mark.golden
@pytest.mark.parametrize("path", OTHER_TEMPLATES, ids=lambda path: path.stem)
def test_the_same_holds_under_every_other_template(path):
    files = models.files("llama")
    model = ModelFormat(FormatSettings(model=files.name, chat_template=str(path)), files)
    for protocol in ROUTES:
        assert_all_are_whole(model, protocol, f"{protocol} {path.stem}", HISTORIES // 8)


def assert_all_are_whole(model, protocol, name, count):
    render, strictly = renderer(model, protocol), renderer(model, protocol, strict=True)
    for seed in range(count):
        history = History(f"{name} {seed}")
        prompt, adjusted = render(history)
        text = rendered(model, prompt)["prompt"]
        assert [word for word in history.words if word not in text] == [], (seed, text)
        has_ids = all(c.id for t in history.turns for c in t.calls) and all(
            turn.call_id for turn in history.turns if turn.role == "tool"
        )
        if has_ids and not adjusted:
            assert strictly(history)[0].ids == prompt.ids, seed


def test_typed_markers_stay_text_whatever_is_rearranged(model):
    render, vocabulary = renderer(model, "chat"), model.vocabulary
    markers = [text for text in vocabulary.controls if not any(map(str.isdigit, text))][:60]

    def controls(seed, suffix):
        return [id for id in render(History(seed, suffix))[0].ids if id in vocabulary.control_ids]

    for seed in range(HISTORIES // 2):
        assert controls(seed, "x".join(markers)) == controls(seed, "zqz"), seed
