"""The three kinds of broker: the embedded one, a fleet's own Mosquitto, and what to ask of any other."""
