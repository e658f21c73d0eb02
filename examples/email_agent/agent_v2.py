"""The second version: fuller retrieval, a prompt with rules, a guardrail, and a span for each step."""

import re

from crm import CUSTOMERS
from model import chat

from tracegrade import Document, SpanType, trace

MOST_WORDS = 120
RULES = f"""You write follow-up emails for a sales team.
- Do what the brief asks, and nothing that it rules out.
- Greet the contact by name.
- State only facts that are in the records. Invent no price, date or promise.
- Be warm and professional, in at most {MOST_WORDS} words.
- End with one next step that says who does what, and when.
- Sign as "The account team". Reply with the email alone."""


@trace(span_type=SpanType.RETRIEVER)
def fetch_records(customer: str) -> list[Document]:
    return [
        Document(f"{kind.replace('_', ' ').capitalize()}: {text}", {"doc_uri": f"crm://{customer}/{kind}"})
        for kind, text in CUSTOMERS[customer].items()
    ]


@trace(span_type=SpanType.PARSER)
def build_prompt(customer: str, brief: str, records: list[str]) -> list[dict]:
    request = f"Customer: {customer}\nBrief: {brief}\n\nRecords:\n" + "\n".join(records)
    return [{"role": "system", "content": RULES}, {"role": "user", "content": request}]


@trace(span_type=SpanType.GUARDRAIL)
def find_problems(email: str, contact: str) -> list[str]:
    first_name = contact.split()[0]
    checks = {
        f"Cut it to {MOST_WORDS} words.": len(email.split()) > MOST_WORDS,
        f"Greet {first_name} by name.": first_name not in email,
        "Fill in or remove the [placeholders].": re.search(r"\[[^\]]+\]", email),
    }
    return [fix for fix, needed in checks.items() if needed]


@trace(span_type=SpanType.AGENT)
def write_email(customer: str, brief: str) -> str:
    records = [document.page_content for document in fetch_records(customer)]
    messages = build_prompt(customer, brief, records)
    email = chat(messages)
    if problems := find_problems(email, CUSTOMERS[customer]["contact"]):
        revision = f"{' '.join(problems)} Reply with the email alone."
        email = chat([*messages, {"role": "assistant", "content": email}, {"role": "user", "content": revision}])
    return email
