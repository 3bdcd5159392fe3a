"""Entry points that check and correct a checkpoint's files."""

from pathlib import Path

from turnwright.checkpoint import read_checkpoint_files
from turnwright.doctor.checkpoint_checks import CHECKS, CheckpointUnderTest
from turnwright.doctor.checkpoint_fix import build_corrected_files, build_engine_commands, write_files
from turnwright.doctor.findings import Report, sanitize_report
from turnwright.doctor.stock_template import StockTemplate
from turnwright.types.errors import SetupError


def _load_checkpoint(model: str, revision: str | None) -> tuple[Path, CheckpointUnderTest]:
    checkpoint_files = read_checkpoint_files(model, revision=revision)
    source = checkpoint_files.tool_template or checkpoint_files.template
    if not (source or checkpoint_files.generation_config or checkpoint_files.config):
        raise SetupError(f"{model} has no chat template and no config. Pass a checkpoint directory.")
    stock = StockTemplate(source, checkpoint_files.special_tokens) if source else None
    return checkpoint_files.gguf or checkpoint_files.directory, CheckpointUnderTest(
        stock, checkpoint_files.generation_config, checkpoint_files.context_length
    )


def check_checkpoint(model: str, revision: str | None = None) -> Report:
    _, files = _load_checkpoint(model, revision)
    findings = sorted((check.run_check(files) for check in CHECKS), key=lambda finding: finding.kind)
    return sanitize_report(Report(target=model, checks=tuple(findings)))


def fix_checkpoint(report: Report, output_directory: Path, revision: str | None = None) -> list[str]:
    """Write corrected files to `output_directory` and return each engine's command line for them."""
    source, files = _load_checkpoint(report.target, revision)
    contents = build_corrected_files(files, {finding.id for finding in report.failures})
    write_files(contents, output_directory, source)
    return build_engine_commands(contents, output_directory)
