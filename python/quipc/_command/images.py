"""Loads the processor of a model that sees images, as late as it can."""

import functools
from typing import Any

import transformers

from quipc._command.learner import anchored
from quipc._command.settings import Settings
from quipc._data.image_processor import ImageProcessor
from quipc._errors import Error, explained
from quipc._support import private

_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json")


class Processors:
    """`config` is of the model as it loads for text, which may leave its tower out."""

    def __init__(self, settings: Settings, config: Any, tokenizer: Any) -> None:
        self._settings, self._source, self._tokenizer = settings, anchored(settings.model), tokenizer
        self._has_tower = config.get_text_config() is not config

    @functools.cached_property
    def _stock(self) -> Any:
        """The processor, or the error that only images make matter."""
        name, source = self._settings.model, self._source
        if not any(
            transformers.utils.cached_file(source, file, **private.NONE_IF_MISSING) for file in _PROCESSOR_FILES
        ):
            return Error(f"{name} has no processor for images. --columns image=,images= leaves them out")
        try:
            with explained(f"load the processor of {name}"):
                processor = transformers.AutoProcessor.from_pretrained(source, trust_remote_code=False)
        except Error as error:
            return Error(f"quipc {error}")
        return processor if hasattr(processor, "image_processor") else Error(f"{name} has no processor for images")

    def share_template(self) -> None:
        """Some models keep theirs with the processor alone, or have one there that writes images too."""
        if self._has_tower and self._tokenizer is not None and not self._settings.chat_template:
            self._tokenizer.chat_template = getattr(self._stock, "chat_template", None) or self._tokenizer.chat_template

    def with_tokenizer(self) -> Any:
        """As it is to be saved. None if there is none."""
        if isinstance(self._stock, Error) or self._tokenizer is None:
            return None
        self._stock.tokenizer, self._stock.chat_template = self._tokenizer, self._tokenizer.chat_template
        return self._stock

    def for_images(self) -> ImageProcessor:
        if isinstance(self._stock, Error):
            raise self._stock
        config = transformers.AutoConfig.from_pretrained(self._source, trust_remote_code=False)
        if (placeholder := getattr(config, "image_token_id", None)) is None:
            raise Error(f"a {config.model_type} model has no token that stands for one")
        return ImageProcessor(self.with_tokenizer(), placeholder, self._settings.image_pixels)
