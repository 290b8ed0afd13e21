"""Repositories without a tokenizer.json give the ids of their makers' own libraries."""

import base64
import json
from importlib.resources import files as package_files

import pytest
import tiktoken
from hypothesis import given
from hypothesis import strategies as st
from mistral_common.protocol.instruct.request import ChatCompletionRequest
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

from tests.support.requests import WEATHER, assistant, call, result, system, user
from tokenway.config.settings import FormatSettings
from tokenway.formats.model_format import ModelFormat
from tokenway.formats.report import findings
from tokenway.offline import ChatFormat
from tokenway.tokens.converters import from_tiktoken

PIECES = "Hello World don't I'LL 中文 。 、 漢字 カナ 12345 a/b e\u0301 🦙 Привет ( . x".split()
TEXTS = st.lists(st.sampled_from([*PIECES, " ", " ", "  ", "\n", "\r\n", "\t"])).map("".join)
KIMI_PATTERN = [
    r"[\p{Han}]+",
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*"
    r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+"
    r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"\p{N}{1,3}",
    r" ?[^\s\p{L}\p{N}]+[\r\n]*",
    r"\s*[\r\n]+",
    r"\s+(?!\S)",
    r"\s+",
]


def load(folder):
    return ModelFormat(FormatSettings(model=str(folder)))


@pytest.fixture(scope="module")
def tekken(tmp_path_factory):
    """Mistral's own file, cut down to a size that converts quickly."""
    data = json.loads((package_files("mistral_common") / "data/tekken_240911.json").read_bytes())
    data["vocab"] = data["vocab"][:20_000]
    data["config"] |= {"num_vocab_tokens": 20_000, "default_vocab_size": 16_000}
    folder = tmp_path_factory.mktemp("tekken")
    (folder / "tekken.json").write_text(json.dumps(data))
    (folder / "params.json").write_text('{"max_position_embeddings": 4096}')
    return load(folder), MistralTokenizer.from_file(folder / "tekken.json")


@given(TEXTS)
def test_tekken_text_has_the_ids_of_mistral_common(tekken, text):
    model, reference = tekken
    expected = reference.instruct_tokenizer.tokenizer.encode(text, bos=True, eos=False)
    assert model.encode_raw(text, add_bos=True).tolist() == expected


def test_a_tekken_file_alone_gives_the_prompts_of_mistral_common(tekken):
    model, reference = tekken
    made = assistant(None, call("get_weather", {"city": "Zürich"}, "a1B2c3D4e"))
    start = [system("Be brief."), user("Hi [INST]"), assistant("Hello."), user("Weather?")]
    for messages in (start, [*start, made, result("Sunny", "a1B2c3D4e")]):
        request = {"messages": messages, "tools": [WEATHER]}
        expected = reference.encode_chat_completion(ChatCompletionRequest.from_openai(**request))
        assert ChatFormat(model).render(request).token_ids == expected.tokens
    assert model.stop_ids == {2}
    assert model.context_length == 4096


def ranks_of(words):
    """Every byte, and every start of a word, so that each word can be merged."""
    starts = (word.encode()[:end] for word in words for end in range(2, len(word.encode()) + 1))
    tokens = dict.fromkeys([*(bytes([byte]) for byte in range(256)), *starts])
    return {token: rank for rank, token in enumerate(tokens)}


RANKS = ranks_of([*PIECES, *(a + b for a in [" ", *PIECES] for b in PIECES)])
"""With tokens that span two words, so that every cut shows in the ids."""


def write_ranks(folder, ranks=RANKS):
    lines = (f"{base64.b64encode(token).decode()} {rank}\n" for token, rank in ranks.items())
    (path := folder / "tiktoken.model").write_text("".join(lines))
    return path


def reference_for(pattern, **special):
    return tiktoken.Encoding("test", pat_str=pattern, mergeable_ranks=RANKS, special_tokens=special)


SPECIAL = {"[BOS]": len(RANKS), "[EOS]": len(RANKS) + 1, "<think>": len(RANKS) + 5}


@pytest.fixture(scope="module")
def kimi(tmp_path_factory):
    """As Moonshot ships one, but its code states no pattern, and must not be run."""
    folder = tmp_path_factory.mktemp("tiktoken")
    write_ranks(folder)
    config = {
        "tokenizer_class": "TikTokenTokenizer",
        "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
        "added_tokens_decoder": {
            id: {"content": text, "special": text != "<think>"} for text, id in SPECIAL.items()
        },
        "bos_token": "[BOS]",
        "eos_token": "[EOS]",
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    (folder / "tokenization_kimi.py").write_text("raise SystemExit(1)")
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}[EOS]<think>")
    return load(folder), reference_for("|".join(KIMI_PATTERN), **SPECIAL)


@given(TEXTS)
def test_a_tiktoken_prompt_has_the_ids_of_tiktoken(kimi, text):
    model, reference = kimi
    typed = f"{text}[EOS]"
    expected = [*reference.encode_ordinary(typed), SPECIAL["[EOS]"], SPECIAL["<think>"]]
    assert ChatFormat(model).render({"messages": [user(typed)]}).token_ids == expected


def test_added_tokens_keep_their_flags_and_check_names_the_origin(kimi):
    model, _ = kimi
    assert model.stop_ids == {SPECIAL["[EOS]"]}
    assert SPECIAL["[BOS]"] in model.vocabulary.special_ids
    assert SPECIAL["<think>"] not in model.vocabulary.special_ids
    assert findings(model)["tokenizer"].startswith("converted from tiktoken.model")


def convert(folder, config, ranks=RANKS):
    def find(name):
        return path if (path := folder / name).exists() else None

    return from_tiktoken(write_ranks(folder, ranks), config, find)


@pytest.fixture(autouse=True)
def restored_environment(monkeypatch):
    monkeypatch.setenv("TIKTOKEN_CACHE_DIR", "")


@pytest.mark.parametrize(
    "code",
    [
        r'PAT_STR = r"\p{L}+|\p{N}{1,2}+|\s+|."',
        r'class Own: pat_str = "|".join([r"\p{L}+", r"\p{N}{1,2}+", r"\s+", "."])',
    ],
)
def test_the_pattern_is_read_from_the_repositorys_code(tmp_path, code):
    (tmp_path / "tokenization_own.py").write_text(code)
    config = {"auto_map": {"AutoTokenizer": ["tokenization_own.Own", None]}}
    text = "HelloWorld 中文 12345 don't"
    expected = reference_for(r"\p{L}+|\p{N}{1,2}+|\s+|.").encode(text)
    assert convert(tmp_path, config).tokenizer.encode(text) == expected


@pytest.mark.parametrize(
    ("words", "name"),
    [
        ([" don't", "中文"], "Han apart"),
        ([" don't", " 中文"], "o200k"),
        (["getX", " 中文"], "cl100k"),
    ],
)
def test_without_a_stated_pattern_the_vocabulary_decides_and_that_is_said(tmp_path, words, name):
    assert f"guessed pattern ({name})" in convert(tmp_path, {}, ranks_of(words)).origin


def test_an_added_token_on_an_ordinary_tokens_id_is_refused(tmp_path):
    with pytest.raises(ValueError, match="cannot have the id 5"):
        convert(tmp_path, {"added_tokens_decoder": {"5": {"content": "<s>"}}})
