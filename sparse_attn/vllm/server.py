"""Starting vLLM's OpenAI-compatible server with the plugin switched on."""

from argparse import Namespace
from collections.abc import Mapping, Sequence
from typing import Any

from sparse_attn.vllm import BACKEND, GATED_MODEL, check_version

LOCALHOST = "127.0.0.1"  # vLLM's own default is every interface


def serve(model: str, options: Mapping[str, Any], flags: Sequence[str]) -> None:
    """Serve until interrupted. What cannot be served is refused before any weights load.

    Args:
        model: A folder or a hub id.
        options: ``gate``, ``budget``, ``tolerance`` or ``candidates``, as for ``sparsify``.
        flags: Those of ``vllm serve``.
    """
    check_version()
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.entrypoints.common.startup import cli_env_setup
    from vllm.logger import configure_logging_from_args

    cli_env_setup()
    arguments, command = parse(model, options, flags), ServeSubcommand()
    configure_logging_from_args(arguments)
    command.validate(arguments)
    command.cmd(arguments)


def parse(model: str, options: Mapping[str, Any], flags: Sequence[str]) -> Namespace:
    """Return the arguments of ``vllm serve`` for those of ``serve``."""
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    from sparse_attn.vllm.settings import KEY, ServedModel

    parser = FlexibleArgumentParser(prog="sparse-attn")
    ServeSubcommand().subparser_init(parser.add_subparsers(dest="subparser"))
    arguments = parser.parse_args(["serve", model, *flags])
    arguments.host = arguments.host or LOCALHOST
    options = arguments.additional_config[KEY] = {**arguments.additional_config.get(KEY, {}), **options}
    served = ServedModel(model, options, revision=arguments.revision)
    served.check_weights()
    if served.target == "indexer":
        arguments.model_class_overrides = dict.fromkeys(served.architectures, GATED_MODEL)
    else:
        _choose_backend(arguments)
    return arguments


def _choose_backend(arguments: Namespace) -> None:
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    custom = AttentionBackendEnum.CUSTOM
    if arguments.attention_backend is not None:
        raise ValueError("--attention-backend would replace sparse attention; leave it out")
    if not custom.is_overridden() or custom.get_path() != BACKEND:
        raise ValueError(
            "vLLM has not loaded sparse_attn as its CUSTOM backend; set VLLM_PLUGINS=sparse_attn"
        )
    arguments.attention_backend = custom
