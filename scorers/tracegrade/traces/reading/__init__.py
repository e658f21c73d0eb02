"""What a trace asked, answered, called and lacks, worked out from its spans whichever library wrote them."""
