"""A secret is masked in every usual notation, and the text that only talks about secrets is left alone."""

import json

import pytest

from tests.collector.privacy.test_redaction import EVERYTHING, redacted
from tests.support import spans as build
from tracegrade.otlp.signals import Signal
from tracegrade.pii import find
from tracegrade_collector.privacy.redact import Redactor

SECRETS = Redactor(["secret"], [])
V, MASK = "Zq8fK2mPx7Lw9Rt4", "[REDACTED:secret]"

# The secret is what stands between « and ».
NOTATIONS = """
postgres://app:«p@ssV»@db:5432/x
postgres://app:«a/V»@db:5432/x
mysql://app:«#?:V!$&(»@db/x and more
redis://:«V»@cache
amqp://me@corp:«V»@mq.example.com/
git+https://ci:«V»@example.com/org/repo.git@main
postgres://app:«V»@db/x?notify=ops@example.com
['redis://a:«V»@one', 'redis://b:«V»@two']
{"api_key": {"value": "«V»", "type": "static"}, "user": "jane"}
{"api_key": {"prod": ["«V»", "«V»"]}, "user": "jane"}
{"headers": [["Accept", "text/html"], ["Authorization", "«Basic V»"]]}
{"headers": [["X-Api-Key", "«sesame»"], ["Accept", "text/html"]]}
["Host", "example.com", "Authorization", "«Basic V»", "Accept", "text/html"]
[{"name": "password", "value": "«V»"}, {"name": "user", "value": "jane"}]
[{"value": "«V»", "name": "password"}, {"value": "jane", "name": "user"}]
{"Name": "DB_PASSWORD", "Type": "SecureString", "Value": "«V»"}
{"key": "password", "value": {"stringValue": "«V»"}}
The call was {"name": "password", "value": "«V»"}, I think
{"user": "jane", "password": "«V and the rest was cut o»
<password>«V»</password>
<wsse:Password Type="text">«open V»</wsse:Password>
<apiKey><![CDATA[«V»]]></apiKey>
<add key="ApiKey" value="«V»"/>
<entry key="db.password">«V»</entry>
<name>db.password</name> <value>«V»</value>
<login user="jane" password="«it's V»"/>
db:¶  password: «V»¶  host: db
db:¶  password: «changeme»¶  host: db
password:      «a,b(V»
password: |¶  «V»¶host: db
api_key:¶  type: static¶  value: «V»¶host: db1234
env:¶- name: DB_PASSWORD¶  value: «V»¶- name: HOST¶  value: db1234
{'api_key': {'value': '«V»'}, 'user': 'jane'}
{'authorization': ['«Basic V»']}
[(b'host', b'example.com'), (b'authorization', b'«Basic V»')]
Header(name='Authorization', value='«Basic V»')
Settings(api_key=SecretStr('«V»'), password=b'«V»')
os.environ["OPENAI_API_KEY"] = "«V»"
password: str = "«V»"
{ apiKey: `«V»`, 'password' => '«V»' }
request.setHeader("X-Api-Key", "«V»")
GET /login?user=jane&password=«sesame»&next=home
/cb?access_token=«V%2F»&state=1
next=%2Flogin%3Fpassword%3D«V»
Server=db;Password=«V»;Database=shop
export DB_PASSWORD=«V»
mysql --password «V» shop
**Password:** «V»
curl -H "Authorization: ApiKey «V»" example.com
Proxy-Authorization: Basic «V»
«-----BEGIN RSA PRIVATE KEY-----¶Proc-Type: 4,ENCRYPTED¶DEK-Info: AES-128-CBC,AB¶¶V¶-----END RSA PRIVATE KEY-----»
"""
ORDINARY = """
To reset your password, open Settings. The secret is patience.
Reset your password:¶  1. Open the app¶  2. Choose Account
Password:¶  must have eight characters
password: required
{"required": ["username", "password", "confirm_password", "userId"]}
{"required": ["password", "email"]}
{"properties": {"password": {"type": "string", "description": "The user's password", "minLength": 8}}}
{"password": "", "user": "jane"}
[{"name": "password"}, {"name": "user", "value": "jane"}]
{"name": "reset_password", "arguments": {"value": "jane"}}
{"topic": "password", "value": "high"}
env:¶- name: DB_PASSWORD¶  valueFrom: vault¶- name: HOST¶  value: db1234
<label for="password">Your password</label><input name="password" type="password">
usage: login --password <password> [--user <name>]
password = input("Enter password: ") or ask("again")
client = Client(api_key=os.getenv("KEY"), password=password, secret=settings.clientSecret)
api_key: ${API_KEY}
def login(password: Optional[str] = None):
http://localhost:8080/users/@me and https://example.com:443/?to=ops@example
ssh://git@example.com:org/repo@v1
The bearer of this letter has authorization from the board.
"""


def lines(text):
    return [line.replace("¶", "\n") for line in text.strip().splitlines()]


def written_and_masked(notation):
    parts = notation.replace("»", "«").split("«")
    written = (
        part.replace("V", V, 1) if number % 2 and "BEGIN" not in part else part for number, part in enumerate(parts)
    )
    return "".join(written), "".join(MASK if number % 2 else part for number, part in enumerate(parts))


@pytest.mark.parametrize("notation", lines(NOTATIONS))
def test_a_secret_is_masked_and_nothing_around_it_at_any_depth_of_quoting(notation):
    text, expected = written_and_masked(notation)
    for _ in range(3):
        assert redacted({"input.value": text}, SECRETS) == {"input.value": expected}
        assert redacted({"input.value": expected}, SECRETS) == {"input.value": expected}
        text, expected = json.dumps({"content": text}), json.dumps({"content": expected})


@pytest.mark.parametrize("text", lines(ORDINARY))
def test_text_about_secrets_is_left_alone(text):
    for value in text, json.dumps({"content": text}):
        assert redacted({"input.value": value}, SECRETS) == {"input.value": value}


def fill(target, value):
    if isinstance(value, dict):
        for key, member in value.items():
            fill(target.kvlist_value.values.add(key=key).value, member)
    elif isinstance(value, list):
        for member in value:
            fill(target.array_value.values.add(), member)
    else:
        target.string_value = value


@pytest.mark.parametrize("redactor", [EVERYTHING, Redactor(["secret"], ["(?!)"])])
@pytest.mark.parametrize(
    "shape",
    [
        lambda secret: {"api_key": {"type": "static", "value": secret}, "user": "jane"},
        lambda secret: {"http.request.header.authorization": [secret]},
        lambda secret: {"headers": [["Authorization", secret], ["Accept", "text/html"]]},
        lambda secret: {"env": [{"name": "DB_PASSWORD", "value": secret}, {"name": "HOST", "value": "db1234"}]},
        lambda secret: {"headers.0.name": "Authorization", "headers.0.value": secret, "input.value": "db1234"},
        lambda secret: {"api_key.value": secret, "password": json.dumps({"old": secret})},
        lambda secret: {"tool.name": "reset_password", "input.value": "db1234", "fields": ["password", "email"]},
    ],
)
def test_a_secret_is_masked_in_otlps_own_lists_and_maps(shape, redactor):
    span = build.span("step")

    def encoded(secret):
        del span.attributes[:]
        for key, value in shape(secret).items():
            fill(span.attributes.add(key=key).value, value)
        return build.request([span]).SerializeToString()

    assert redactor(Signal.TRACES, encoded(V)) == encoded(MASK)


@pytest.mark.timeout(60)
@pytest.mark.parametrize(
    "unit",
    ["password:{'", "password:\n ", "<password>", "name=password,", "['password','", "://a:b@", "secret=a(", "secret "],
)
def test_a_long_repetition_of_a_notation_does_not_stall_the_search(unit):
    text = unit * (50_000 // len(unit)) + "\n" * 5000 + f"password={V}"
    assert text[find(text, ["secret"])[-1].start :] == V
