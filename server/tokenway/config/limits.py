"""How large a request may be."""

from pydantic import Field

from tokenway.config.values import MIB, Count, Options


class Limits(Options):
    """Limits on a request"""

    max_body_bytes: Count = 32 * MIB
    """The size of a request body, after decompression."""
    max_json_depth: int = Field(default=64, ge=8, le=128)
    """The nesting of a request's JSON, schemas included."""
    max_json_values: Count = 3_000_000
    """The values in a request's JSON, token ids included."""
    max_json_fields: Count = 400_000
    """Those of them that are objects, lists or fields, or are in tools, schemas and arguments."""
    max_messages: Count = 10_000
    """The messages in a request."""
    max_tools: Count = 1024
    """The tools in a request."""
    max_schema_size: Count = 100_000
    """The parts of all schemas that a request's grammar holds to, with references expanded."""
    max_pattern_length: Count = 4096
    """The characters in a `pattern` of such a schema, or in a regex that binds an answer."""
    max_n: Count = 128
    """The choices for one prompt."""
    max_choices: Count = 2048
    """The choices for all prompts of one request."""
    max_inputs: Count = 2048
    """The texts to embed, or the documents to rank, in a request."""
    max_stop_strings: Count = 64
    """The stop strings in a request."""
    max_stop_length: Count = 1024
    """The characters in a stop string."""
    max_listed_ids: Count = 65_536
    """The entries of each of `logit_bias`, `stop_token_ids` and `allowed_token_ids`."""
    max_bad_words: Count = 128
    """The entries of `bad_words`."""
    max_request_bytes: Count = 256 * MIB
    """What all choices of a request send to the engine: each has its ids, images and grammar."""
    max_reply_bytes: Count = 256 * MIB
    """The size of a reply that is not streamed, and of a prompt's logprobs in any reply."""
    max_pdf_characters: Count = 400_000
    """The text that is taken from a PDF."""
    max_pdf_seconds: Count = 10
    """The processor time for reading a PDF. The pages that were read by then are used."""
    max_new_pdfs: Count = 8
    """The PDFs that are read for one request. Those whose text is remembered do not count."""
    max_images: Count = 64
    """The images in a request."""
    max_image_bytes: Count = 20 * MIB
    """The size of an image file."""
    max_image_pixels: Count = 40_000_000
    """The width times the height of an image."""
    max_request_pixels: Count = 400_000_000
    """The pixels of all images in a request, times `n`."""
    max_decoded_pixels: Count = 140_000_000
    """The pixels of all images in a request, each counted once."""
