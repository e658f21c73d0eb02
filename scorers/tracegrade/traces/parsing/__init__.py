"""What recorded values hold: reprs, streams, ReAct steps, token counts and binary content."""
