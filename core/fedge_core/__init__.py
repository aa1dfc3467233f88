"""What both sides share: the job, plans, messages, the codec and the MQTT link."""
