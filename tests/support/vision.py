"""Tiny vision models around SmolLM2's tokenizer, and pictures to show them."""

import base64
import io
import json
from functools import cache

import PIL.Image

from tests.support import models

PLACEHOLDER = "<image>"
SIDE, PATCH = 32, 8
IMAGE_TOKENS = (SIDE // PATCH) ** 2
CONTEXT = 256

_TEMPLATE = r"""
{%- for message in messages %}
    {{- "<|im_start|>" ~ message.role ~ "\n" }}
    {%- if message.content is string %}
        {{- message.content }}
    {%- else %}
        {%- for part in message.content %}
            {{- "<image>" if part.type == "image" else part.text }}
        {%- endfor %}
    {%- endif %}
    {{- "<|im_end|>\n" }}
{%- endfor %}
{{- "<|im_start|>assistant\n" if add_generation_prompt }}
""".strip()
LAYERS = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}


@cache
def folder():
    """Everything but the weights, so that it needs no torch."""
    family = models.Family(None, "<|im_end|>", PLACEHOLDER, template=_TEMPLATE)
    path = models.write_family(models.scratch() / "llava", family)
    added = json.loads((path / "tokenizer.json").read_bytes())["added_tokens"]
    (image_id,) = (token["id"] for token in added if token["content"] == PLACEHOLDER)
    files = {
        "config": {
            "architectures": ["LlavaForConditionalGeneration"],
            "model_type": "llava",
            "image_token_index": image_id,
            "image_seq_length": IMAGE_TOKENS,
            "text_config": {
                "model_type": "llama",
                "vocab_size": image_id + 1,
                "max_position_embeddings": CONTEXT,
                **LAYERS,
            },
            "vision_config": {
                "model_type": "clip_vision_model",
                "image_size": SIDE,
                "patch_size": PATCH,
                **LAYERS,
            },
        },
        "preprocessor_config": {
            "image_processor_type": "CLIPImageProcessor",
            "size": {"shortest_edge": SIDE},
            "crop_size": {"height": SIDE, "width": SIDE},
            # So that a pixel's values are its colour, from 0 to 1.
            "image_mean": [0, 0, 0],
            "image_std": [1, 1, 1],
        },
        "processor_config": {
            "processor_class": "LlavaProcessor",
            "image_token": PLACEHOLDER,
            "patch_size": PATCH,
            "num_additional_image_tokens": 1,
            "vision_feature_select_strategy": "default",
        },
    }
    for name, content in files.items():
        (path / f"{name}.json").write_text(json.dumps(content))
    return str(path)


@cache
def folder_with_weights():
    from safetensors.torch import save_model
    from transformers import AutoConfig, LlavaForConditionalGeneration

    network = LlavaForConditionalGeneration(AutoConfig.from_pretrained(folder()))
    save_model(network, f"{folder()}/model.safetensors")
    return folder()


@cache
def folder_with_shifted_positions():
    """A Qwen2-VL with random weights, large enough for a wrong position to change its tokens."""
    import torch
    import transformers

    tokens = ("<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>")
    template = _TEMPLATE.replace(PLACEHOLDER, "".join(tokens[:3]))
    family = models.Family(None, "<|im_end|>", " ".join(tokens), template=template)
    path = models.write_family(models.scratch() / "qwen2-vl", family)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(path, pad_token="<|im_end|>")
    start, image_id, end, video_id = tokenizer.convert_tokens_to_ids(tokens)
    config = transformers.Qwen2VLConfig(
        text_config={
            **LAYERS,
            "num_key_value_heads": 2,
            "vocab_size": len(tokenizer),
            "initializer_range": 0.5,
            "rope_parameters": {"rope_type": "default", "mrope_section": [2, 3, 3]},
            "bos_token_id": None,
            "eos_token_id": None,
        },
        vision_config={"depth": 1, "embed_dim": 32, "hidden_size": 32, "patch_size": PATCH},
        vision_start_token_id=start,
        image_token_id=image_id,
        vision_end_token_id=end,
        video_token_id=video_id,
    )
    config.vision_config.num_heads = 2
    config.vision_config.in_chans = 3  # As in the maker's files. SGLang reads it.
    torch.manual_seed(0)
    transformers.Qwen2VLForConditionalGeneration(config).save_pretrained(path)
    pictures = transformers.Qwen2VLImageProcessor(patch_size=PATCH, min_pixels=(2 * PATCH) ** 2)
    videos = transformers.Qwen2VLVideoProcessor()
    transformers.Qwen2VLProcessor(pictures, tokenizer, videos, template).save_pretrained(path)
    return str(path)


def picture(colour="red", size=(8, 8), format="PNG", mode="RGB", **options):
    file = io.BytesIO()
    PIL.Image.new(mode, size, colour).save(file, format, **options)
    return file.getvalue()


def data_url(data, kind="image/png"):
    return f"data:{kind};base64,{base64.b64encode(data).decode()}"


def image(source):
    """A chat part, from a file's bytes or a URL."""
    url = data_url(source) if isinstance(source, bytes) else source
    return {"type": "image_url", "image_url": {"url": url}}


def text(value):
    return {"type": "text", "text": value}
