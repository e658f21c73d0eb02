"""The first version: one record, and a prompt that says little."""

from crm import CUSTOMERS
from model import chat

from tracegrade import Document, SpanType, trace


@trace(span_type=SpanType.RETRIEVER)
def fetch_records(customer: str) -> list[Document]:
    return [Document(CUSTOMERS[customer]["account"], {"doc_uri": f"crm://{customer}/account"})]


@trace(span_type=SpanType.AGENT)
def write_email(customer: str, brief: str) -> str:
    records = "\n".join(document.page_content for document in fetch_records(customer))
    return chat([{"role": "user", "content": f"Write a sales email to {customer}. {brief}\n\n{records}"}])
