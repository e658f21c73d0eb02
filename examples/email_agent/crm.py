"""A stand-in for a CRM, with made-up customers, and the requests that the agent is evaluated on."""

import json
from pathlib import Path

CUSTOMERS = json.loads((Path(__file__).parent / "customers.json").read_text(encoding="utf-8"))

REQUESTS = [
    {"inputs": {"customer": customer, "brief": brief}}
    for customer, brief in [
        ("Alder Freight", "Follow up on the demo, and offer a call about pricing."),
        ("Alder Freight", "Tell them where their open support ticket stands."),
        ("Birchwood Clinics", "Remind them of the renewal. Do not mention discounts."),
        ("Birchwood Clinics", "Answer the question that they asked in the last meeting."),
        ("Cinder Games", "Check in after the trial, in three sentences at most."),
        ("Cinder Games", "Invite them to the next onboarding session."),
        ("Dunmore Data", "Apologise for the outage, and say what we changed."),
        ("Dunmore Data", "Ask who should sign the order form."),
        ("Elm Street Books", "Win them back, without pressure."),
        ("Elm Street Books", "Tell them that the feature they asked for has shipped."),
        ("Fjord Energy", "Send a recap of the security review."),
        ("Fjord Energy", "Ask for a date for the pilot, and mention the open ticket."),
    ]
]
