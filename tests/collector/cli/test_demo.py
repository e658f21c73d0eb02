"""`tracegrade demo`"""

import re

from tests.support.spans import attributes

SLICE = "1. customer.tier=business, service.version=2.0, topic=warranty"


def test_the_demo_needs_nothing_and_names_what_the_second_release_broke(serve, tmp_path):
    collector = serve(start=False, auth_token="of another collector")
    finished = collector.run("demo", "--html", "demo.html")
    assert (finished.returncode, finished.stderr) == (0, "")
    assert finished.stdout.count("FAIL ") == 1 and "1,000 scored traces" in finished.stdout
    assert SLICE in finished.stdout and "service.version=2.0 is worse than 1.0" in finished.stdout
    assert re.search(r"Why\n +1\. .*The search found nothing", finished.stdout)
    assert "warranty" in (tmp_path / "demo.html").read_text() and not collector.settings["data_dir"].exists()


def test_the_demo_reports_what_the_backend_got(serve, backend):
    shown = serve(backend, start=False).run("demo").stdout
    verdicts = [attributes(got).get("eval.grounded") for got in backend.spans]
    assert f"{verdicts.count('no')} of {verdicts.count('no') + verdicts.count('yes'):,} failed" in shown


def test_the_demo_says_so_if_the_backend_is_down(serve, backend):
    backend.stop()
    finished = serve(backend, start=False).run("demo")
    assert finished.returncode == 2 and "did not take the traces" in finished.stderr
