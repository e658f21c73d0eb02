"""Makes demo.png from a real run of `tracegrade demo`. It needs Chromium, and Playwright from the test group."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from playwright.sync_api import sync_playwright

with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
    report = Path(folder, "report.html")
    subprocess.run([sys.executable, "-m", "tracegrade_collector", "demo", "--html", report], check=True)
    browser = playwright.chromium.launch(executable_path=shutil.which("chromium") or shutil.which("chromium-browser"))
    page = browser.new_page(viewport={"width": 1140, "height": 800})
    page.goto(report.as_uri())
    page.locator("#scorer-0").screenshot(path=Path(__file__).with_name("demo.png"))
