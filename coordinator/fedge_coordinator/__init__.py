"""The server's side: enrolment, rounds, aggregation and the store."""
