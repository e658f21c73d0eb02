import pytest

from tracegrade import PIIDetection, RegexMatch, ResponseLength, Skip, Trace
from tracegrade.pii import find


def places(text, label=""):
    return [(kind, text[start:end]) for start, end, kind in find(text, label=label)]


# Tokens are put together here, so that no scanner takes this file for a leak.
RANDOM = "Zx81kQp0Lm27VbN45tRw9YhC3dFs6GjA"
PERSONAL = {
    "email": ["jane.doe+shop@mail.example.co.uk", "o'neil@example.org", "jürgen@münchen.de", "jane%40example.com"],
    "card": ["4111111111111111", "4111 1111 1111 1111", "5500-0000-0000-0004", "3782 822463 10005", "6011000990139424"],
    "phone": [
        *("(415) 555-2671", "415-555-2671", "415.555.2671", "415 555 2671", "1-800-555-0199", "555-123-4567"),
        *("+14155552671", "+1 (415) 555-2671", "+44 20 7946 0958", "+49 30/1234567", "415\u2011555\u20112671"),
        *("020 7946 0958", "06 12 34 56 78", "07700 900123"),
    ],
    "ssn": ["123-45-6789", "078 05 1120"],
    "ip": ["203.0.113.7", "10.0.0.1", "2001:db8::8a2e:370:7334", "fe80::1"],
    "secret": [
        *(f"{prefix}{RANDOM}" for prefix in ("sk-", "sk-ant-api03-", "sk_live_", "ghp_", "xoxb-", "AIza", "hf_")),
        "AKIA" + "IOSFODNN7EXAMPLE",
        f"eyJhbGciOiJIUzI1NiJ9.eyJzdWIiOiIxIn0.{RANDOM}",
        f"-----BEGIN RSA PRIVATE KEY-----\n{RANDOM}\n-----END RSA PRIVATE KEY-----",
    ],
}
HARMLESS = [
    *("order 4155552671", "created: 1735689600", "at 1735689600123", "1735689600123456789", "20270102104446"),
    *("2027-01-02 10:44:46.123456", "02.01.2027 10:44", "01-02-2027 10:44", "2027-01-02T10:44:46+01:00"),
    *("version 1.2.3.4", "v10.2.33.4", "Chrome/120.0.0.0", "react@18.2.0", "logo@2x.png", "@app.route('/')"),
    *("$1,234,567.89", "1 234 567 890 EUR", "100 200 3000", "score 0.4111111111111111", "+0.123456789", "+12.34567890"),
    *("550e8400-e29b-41d4-a716-446655440000", "ORD-415-555-2671", "4111111111111112", "ISBN 978-0-306-40615-7"),
    "9f8e7dab-0123-4567-8901-abcdef012345",
    *("items[100::2]", "std::vector", "10:44:46", "00:1a:2b:3c:4d:5e", "999.1.1.1", "94107-1234"),
    *("Forgot your password: Click the link.", "the bearer of news", "max_tokens: 100000", "api_key=os.environ"),
    *("task-specific-fine-tuning-guide", "hf_hub_download_timeout", "http://localhost:4318/v1/traces"),
]


@pytest.mark.parametrize(("kind", "value"), [(kind, value) for kind, values in PERSONAL.items() for value in values])
def test_personal_data_is_found_whole_wherever_it_stands(kind, value):
    for around in ("{}", "It is {}.", "<{}>, then", "first\\n{}\\nlast", "是{}。"):
        assert places(around.format(value)) == [(kind, value)]


@pytest.mark.parametrize("text", HARMLESS)
def test_ids_times_versions_and_prices_are_not_personal_data(text):
    assert places(text) == []


@pytest.mark.parametrize(
    ("label", "text", "found"),
    [
        ("", "my phone number is 4155552671", ("phone", "4155552671")),
        ("", "Call me at 4155552671!", ("phone", "4155552671")),
        ("user.phone_number", "4155552671", ("phone", "4155552671")),
        ("", "SSN: 123456789", ("ssn", "123456789")),
        ("", "in 2027 4111 1111 1111 1111 123", ("card", "4111 1111 1111 1111")),
        ("", "my password is hunter22", ("secret", "hunter22")),
        ("", "{'api_key': 'open sesame'}", ("secret", "open sesame")),
        ("", "Authorization: Bearer abc.123-def", ("secret", "abc.123-def")),
        ("", "Authorization: Basic dXNlcjpwYXNz", ("secret", "dXNlcjpwYXNz")),
        ("", "postgres://app:s3cret@db/shop", ("secret", "s3cret")),
        ("http.request.header.x-api-key", "anything at all", ("secret", "anything at all")),
    ],
)
def test_the_words_before_a_value_say_what_it_is(label, text, found):
    assert places(text, label) == [found]


@pytest.mark.timeout(60)
@pytest.mark.parametrize(
    "unit",
    ["a", "1", "1 ", "1.", "a.", "@a", "a@a.", "\\", "sk-", "eyJ", "password='", "token=", "abc:", "://a:", "+1"],
)
def test_a_long_repetition_does_not_stall_the_search(unit):
    """A quadratic search would need minutes for these."""
    text = unit * (100_000 // len(unit)) + " jane@example.com"
    assert places(text)[-1] == ("email", "jane@example.com")


def test_pii_detection_names_the_kinds_and_never_the_data():
    feedback = PIIDetection()(outputs="Write to jane@example.com, card 4111 1111 1111 1111.")
    assert (feedback.name, feedback.value) == ("pii_detection", "no")
    assert feedback.rationale == "The answer holds personal data: email, credit_card."
    assert PIIDetection()(outputs="Returns take 30 days.").value == "yes"


@pytest.mark.parametrize(
    ("answer", "value"),
    [
        ("Your card number is 4532-1234-5678-9012.", "no"),
        ("Credit card: 1234 5678 9012 3456", "no"),
        ("Your order number is 1234-5678-9012-3456.", "yes"),
        ("We discard 1234567890123456.", "yes"),
    ],
)
def test_pii_detection_reports_a_mistyped_number_that_is_called_a_card(answer, value):
    assert PIIDetection()(outputs=answer).value == value


def test_pii_detection_reports_what_redaction_masked():
    assert PIIDetection()(outputs="Charge [REDACTED:card].").rationale.endswith("credit_card.")
    assert PIIDetection(pii_types=["phone"])(outputs="[REDACTED:card] jane@example.com").value == "yes"


def test_pii_detection_reads_all_of_a_structured_answer():
    assert PIIDetection()(outputs=["fine", "line\n415-555-2671"]).value == "no"


@pytest.mark.parametrize(
    ("options", "value"),
    [
        ({"pattern": r"\d+ days"}, "yes"),
        ({"pattern": r"\d+ days", "match_type": "fullmatch"}, "no"),
        ({"pattern": "returns.*", "match_type": "fullmatch"}, "no"),
        ({"pattern": "returns.*", "match_type": "fullmatch", "case_insensitive": True}, "yes"),
    ],
)
def test_regex_match(options, value):
    assert RegexMatch(**options)(outputs="Returns take 30 days.").value == value


@pytest.mark.parametrize(
    ("options", "value"),
    [
        ({"min_length": 8, "max_length": 8}, "yes"),
        ({"max_length": 7}, "no"),
        ({"min_length": 9}, "no"),
        ({"max_length": 2, "unit": "words"}, "yes"),
        ({"min_length": 3, "unit": "words"}, "no"),
    ],
)
def test_response_length_bounds_are_inclusive(options, value):
    assert ResponseLength(**options)(trace=Trace.from_values("hi", "Grüße 東京")).value == value


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: RegexMatch(pattern="("), "not a regular expression"),
        (lambda: ResponseLength(), "min_length, max_length or both"),
        (lambda: ResponseLength(min_length=5, max_length=2), "above max_length"),
        (lambda: PIIDetection(pii_types=["passport"]), "credit_card"),
        (lambda: PIIDetection(pii_type=["email"]), "pii_type"),
    ],
)
def test_a_bad_argument_fails_at_construction(make, cause):
    with pytest.raises(ValueError, match=cause):
        make()


@pytest.mark.parametrize("rule", [PIIDetection(), RegexMatch(pattern="x"), ResponseLength(min_length=1)])
def test_no_outputs_is_a_skip_and_an_empty_answer_is_scored(rule):
    with pytest.raises(Skip):
        rule(trace=Trace.from_values("hi", None))
    assert rule(outputs="").value in ("yes", "no")
