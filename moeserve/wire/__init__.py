"""Messages, connections and credentials."""
