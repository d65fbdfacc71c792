"""Methods of a model that ``sparsify`` replaces on that one object, and ``unsparsify`` gives back."""

from collections.abc import Callable
from typing import Any

from sparse_attn.hf.step import is_selected

_DONE = "sparse_attn_overrides"


class Override:
    """Calls ``replacement(model, stock method, ...)`` while the decoder's attention is ours.

    Another library may wrap this in turn, so it steps aside by itself whenever stock attention is selected.
    With ``always``, it does so only when the model is no longer sparsified. Without a ``decoder``, that
    is left to ``replacement``, and a deep copy of ``model`` takes no decoder along.
    """

    def __init__(
        self, model: Any, name: str, replacement: Callable[..., Any], decoder: Any, always: bool
    ) -> None:
        self.model, self.replacement, self.decoder = model, replacement, decoder
        self.always = always
        self.covers_attribute = name in vars(model)
        self.__wrapped__ = getattr(model, name)  # by which transformers reads the signature of ``forward``

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.decoder is None or self._applies():
            return self.replacement(self.model, self.__wrapped__, *args, **kwargs)
        return self.__wrapped__(*args, **kwargs)

    def _applies(self) -> bool:
        return (self.always or is_selected(self.decoder.config)) and "sparsified" in vars(self.decoder)


def override(
    model: Any, name: str, replacement: Callable[..., Any], decoder: Any, *, always: bool = False
) -> None:
    """Do this once for each model and name, even if another library has wrapped the result since."""
    done = vars(model).setdefault(_DONE, set())
    if hasattr(model, name) and name not in done:
        vars(model)[name] = Override(model, name, replacement, decoder, always)
        done.add(name)


def remove_overrides(model: Any) -> None:
    """One that another library has wrapped stays where it is, and steps aside."""
    done = vars(model).pop(_DONE, set())
    for name in [name for name in done if isinstance(vars(model).get(name), Override)]:
        removed = vars(model).pop(name)
        done.remove(name)
        if removed.covers_attribute:
            vars(model)[name] = removed.__wrapped__
    if done:
        vars(model)[_DONE] = done
