"""Writes settings.md from the settings class. Run it after changing a setting."""

from itertools import groupby
from pathlib import Path

from tracegrade_collector.settings import PREFIX, Settings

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
    lines = [HEAD]
    for section, fields in groupby(Settings.model_fields.items(), lambda pair: pair[1].json_schema_extra["section"]):
        lines += [f"## {section}\n", "| Variable | Default | Meaning |", "|---|---|---|"]
        lines += [f"| `{name.upper()}` | {_default(field)} | {field.description} |" for name, field in fields]
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
