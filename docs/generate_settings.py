"""Writes settings.md from the settings class. Run it after changing a setting."""

from pathlib import Path

from tracegrade.settings import PREFIX, LibrarySettings
from tracegrade_collector.settings import Settings

PAGE = Path(__file__).with_name("settings.md")
HEAD = f"""# Settings

<!-- Written by docs/generate_settings.py. Change the settings class, not this page. -->

The collector is set by environment variables. Each name below follows `{PREFIX}`. Times are in seconds and take
fractions. Sizes are in MiB. A variable that starts with `{PREFIX}` and is not listed here stops start-up, with the
closest name. The backend is set by the standard `OTEL_EXPORTER_OTLP_*` variables: see [collector.md](collector.md).
"""


def _default(field) -> str:
    if field.default_factory or field.default in (None, "", []):
        return "unset"
    return f"`{str(field.default).lower() if isinstance(field.default, bool) else field.default}`"


def page() -> str:
    lines, sections = [HEAD], {}
    # The library's variables come first in the class, and on the page they join the collector's sections.
    for name, field in sorted(Settings.model_fields.items(), key=lambda pair: pair[0] in LibrarySettings.model_fields):
        sections.setdefault(field.json_schema_extra["section"], []).append((name, field))
    for section, fields in sections.items():
        lines += [f"## {section}\n", "| Variable | Default | Meaning |", "|---|---|---|"]
        lines += [f"| `{name.upper()}` | {_default(field)} | {field.description} |" for name, field in fields]
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
